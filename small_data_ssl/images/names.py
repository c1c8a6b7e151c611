"""What the names of folders, files and columns say."""

import re

SPLIT_FOLDERS = dict.fromkeys(("train", "training"), "train")
SPLIT_FOLDERS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
SPLIT_FOLDERS |= dict.fromkeys(("test", "testing", "holdout"), "test")
SPLIT_FOLDERS |= dict.fromkeys(("eval", "evaluation"), "eval")  # val, or test if there is a val
SPLIT_FOLDERS |= dict.fromkeys(("unlabeled", "unlabelled", "unsupervised"), "unlabelled")
IMAGE_WORDS = {"image", "images", "img", "imgs"}
FILLER = IMAGE_WORDS | {"set", "data", "dataset", "split", "labeled", "labelled", "v"}


def words(name: str) -> list[str]:
    """'seg_TrainSet2017' -> seg, train, set."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_named(name: str) -> tuple[str, str]:
    """The split in a name, if any, and what else the name says: 'seg_train' -> train, seg."""
    found = [re.sub(r"(?<=...)(set|data|images)$", "", word) for word in words(name)]
    splits = {SPLIT_FOLDERS[word] for word in found if word in SPLIT_FOLDERS}
    if len(splits) > 1:  # train_unlabeled is unlabelled, and test_unlabeled is test
        splits -= {"train" if "train" in splits and "unlabelled" in splits else "unlabelled"}
    rest = " ".join(word for word in found if word not in SPLIT_FOLDERS and word not in FILLER)
    return splits.pop() if len(splits) == 1 else "", rest
