"""The figures that the three papers print, for plot.py to mark beside ours. None is measured here.

Each is keyed by figure, then by the task, protocol and method, with any flags that set it apart.
So a value appears only beside scores that were measured in the same way.
"""

Curve = dict[float | str | None, float]  # x -> y. A level, such as a random encoder's, has no x
Curves = dict[tuple[str, ...], Curve]

SIZES = 1000, 2000, 4000, 8000, 16_000, 32_000, 64_000, 100_000
RATES = 1e-4, 3e-4, 5e-4, 7e-4, 1.5e-3
EPOCHS = 64, 128, 256, 448, 576, 768, 1000
METHODS = "simclr", "vicreg", "dino", "mae"
STARTS = "final", "selected", "distilled"
CIFAR = "cifar10", "cifar10-ijepa"
VTAB = "vtab", "barlow"
SHALLOW = "--predictor-depth 1"
FMOW, EUROSAT = "fMoW to fMoW", "fMoW to EuroSAT"


def at(places: tuple[float | str, ...], *values: float) -> Curve:
    """With fewer values than places, they are for the last ones."""
    return dict(zip(places[-len(values) :], values, strict=True))


# The I-JEPA thesis' Table 8, and its text for the random encoder.
DEEP, NECK = at(SIZES, 58.77, 61.54, 62.63, 62.51), at(SIZES, 58.75, 63.58, 64.10, 60.56)
SMALL = at(SIZES, 32.29, 32.44, 42.83, 54.46, 58.84, 62.58, 67.01, 69.29)  # its Table 3
SMALL_NECK = at(SIZES, 29.32, 30.45, 44.04, 52.38, 61.52, 68.81, 70.06, 70.28)
IJEPA: Curves = {
    (*CIFAR, "ijepa"): DEEP,
    (*CIFAR, "ijepa", SHALLOW): NECK,
    (*CIFAR, "random"): {None: 37.49},
}

# The Barlow thesis' kNN at its smoothed peak, before any cooldown: from Yan Olerinskiy's logs for
# seed 42, and for 8,000 images from its Table 1.
BARLOW_PEAKS = {1000: 10.0, 4000: 12.5, 8000: 15.3, 16_000: 17.5}

# From a draft's figure in that thesis' repository: the mean of three seeds, which at 1,000 images
# are 61.35, 58.89 and 59.41. At 100,000 it is one seed, after 250 epochs.
BARLOW_CIFAR: Curve = at(SIZES[:5], 59.9, 61.2, 61.1, 59.3, 62.8) | {100_000: 71.5}

# From docs/handoff.md in that repository: the best of the author's earlier runs, each of one seed.
# The first four were stopped by a kNN on CIFAR-10's training images.
BARLOW_BEST: Curve = at(SIZES[:5], 61.7, 62.8, 64.8, 66.1, 66.5)

BESIDE: dict[str, Curves] = {
    "curves": {
        # The Barlow thesis' Table 2.
        ("mean", *VTAB): at(SIZES, 33.7, 34.3, 35.1, 35.4, 36.6, 37.6, 38.5, 39.2),
        ("mean_natural", *VTAB): at(SIZES, 21.5, 22.7, 24.0, 25.3, 27.6, 29.1, 30.6, 31.9),
        ("mean_specialized", *VTAB): at(SIZES, 67.9, 68.4, 69.1, 69, 70, 70.3, 70.8, 71.2),
        ("mean_structured", *VTAB): at(SIZES, 27.2, 27.5, 27.7, 27.3, 27.7, 28.8, 29.3, 29.6),
        ("mean", "vtab", "random"): {None: 24.4},
        ("mean_natural", "vtab", "random"): {None: 9.5},
        ("mean_specialized", "vtab", "random"): {None: 57.0},
        ("mean_structured", "vtab", "random"): {None: 21.3},
        ("cifar10", "cifar10-barlow", "barlow"): BARLOW_CIFAR,
        ("cifar10", "cifar10-barlow", "random"): {None: 41.45},  # beside those runs
        # The I-JEPA thesis' text on its Figure 3.
        (*CIFAR, "ijepa"): {1000: 32.87, **DEEP},
        (*CIFAR, "dino"): {100_000: 79.14},
        (*CIFAR, "random"): IJEPA[(*CIFAR, "random")],
    },
    "record": {
        ("cifar10", "cifar10-barlow", "barlow"): BARLOW_CIFAR,
        ("cifar10", "cifar10-barlow", "barlow", "(best single runs)"): BARLOW_BEST,
    },
    "lr": {  # the Barlow thesis' Table 1
        ("kNN at the selected checkpoint", "", "barlow"): at(RATES, 13.9, 14.7, 15.3, 15.8, 3.9),
        ("effective rank at the budget's end", "", "barlow"): at(RATES, 55, 100, 94, 81, 8),
    },
    "overtraining": {  # Yan Olerinskiy's log for 1,000 images and seed 42
        ("knn", "", "barlow"): at(EPOCHS, 3.88, 4.74, 6.78, 10.28, 9.46, 9.62, 8.40),
    },
    "peaks": {("kNN", "", "barlow"): dict(BARLOW_PEAKS.items())},
    "selection": {  # the Barlow thesis' section 4.5: "about 1.5 points"
        ("gain from selecting on mean", "", "barlow"): at(SIZES, 1.5, 1.5),
    },
    "bottleneck": IJEPA,
    "predictor": {  # the I-JEPA thesis' Tables 1 and 2
        (*CIFAR, "ijepa"): {1: NECK[32_000], 2: 63.47, 3: 62.49, 6: DEEP[32_000]},
        (*CIFAR, "ijepa", "--predictor-width 384"): {1: 63.49, 6: 60.17},
    },
    "small": {  # Table 3
        (*CIFAR, "ijepa"): SMALL,
        (*CIFAR, "ijepa", SHALLOW): SMALL_NECK,
    },
    "snapshots": {  # Table 4
        (*CIFAR, "ijepa"): {50: 62.63, 100: 65.03, 150: 64.29, 200: 63.16, 250: 61.73, 300: 61.17},
    },
    "augmentation": {  # Table 5
        (*CIFAR, "ijepa"): {n: DEEP[n] for n in (16_000, 32_000)},
        (*CIFAR, "ijepa", "--arch small"): {16_000: SMALL[16_000]},
        (*CIFAR, "ijepa", "--arch small --jitter 0.25 --blur"): {16_000: SMALL[16_000] - 0.64},
        (*CIFAR, "ijepa", "--jitter 0.25 --blur"): {16_000: 58.50, 32_000: 61.62},
    },
    "updates": {  # Table 6, at each run's last epoch
        (*CIFAR, "ijepa", "n=32000"): {300: DEEP[32_000], 944: 56.62},
        (*CIFAR, "ijepa", SHALLOW, "n=32000"): {300: NECK[32_000], 944: 57.92},
        (*CIFAR, "ijepa", SHALLOW, "n=16000"): {300: NECK[16_000], 1888: 52.52},
    },
    "diagnostics": {  # Table 7
        (*(CIFAR if column == "probe" else (column, "")), "ijepa", *flags): {300: value}
        for column, values in {
            "probe": (62.64, 62.13),
            "knn": (15.51, 17.20),
            "monitor_knn": (49.02, 49.98),
            "effective_rank": (55.41, 47.12),
            "participation_ratio": (36.82, 27.49),
            "cka": (0.757, 0.808),
            "ridge_gap": (-0.00006, 0.00009),
        }.items()
        for flags, value in zip(([SHALLOW], []), values, strict=True)
    },
    "early-stopping": {  # Table 8
        **IJEPA,
        (*CIFAR, "ijepa", "--patience 50"): at(SIZES, 58.77, 60.45, 60.10, 61.46),
        (*CIFAR, "ijepa", f"--patience 50 {SHALLOW}"): at(SIZES, 60.37, 62.18, 62.66, 61.92),
    },
}

# The critical-periods paper's earlier version has other data and larger models, so it gets panels
# of its own. These are keyed by the panel's title, and the series.
READ = 48, 104, 160, 216, 280, 344, 408, 472, 600, 800, 1000
APART: dict[str, Curves] = {
    "periods": {  # Yan Olerinskiy's log of Barlow Twins on 4,000 images: means of three evaluations
        ("kNN on CIFAR-10", "barlow"): at(
            READ, 42.3, 49.1, 52, 53.1, 51.9, 51.5, 50.1, 49.3, 48.1, 46.6, 45.1
        ),
        ("kNN on Tiny-ImageNet", "barlow"): at(
            READ, 5.5, 8, 9.7, 11, 11.8, 12.1, 11.8, 12.5, 12, 11.6, 11.4
        ),
    },
    "fisher": {  # its Table 2
        ("closure on fMoW", "epoch of 1,000"): at(METHODS, 850, 350, 400, 150),
    },
    "deficits": {  # its section 3.2
        ("fMoW", "mean of four methods"): {0: 14, 450: 8, 750: 3},
    },
    "distillation": {  # its Table 2
        (FMOW, "simclr"): at(STARTS, 61.4, 59.3, 61.6),
        (FMOW, "vicreg"): at(STARTS, 62.1, 61.0, 61.7),
        (FMOW, "dino"): at(STARTS, 70.7, 68.4, 69.2),
        (FMOW, "mae"): at(STARTS, 67.9, 60.9, 63.8),
        (EUROSAT, "simclr"): at(STARTS, 95.8, 96.0, 97.1),
        (EUROSAT, "vicreg"): at(STARTS, 86.4, 93.1, 95.4),
        (EUROSAT, "dino"): at(STARTS, 95.7, 97.5, 97.9),
        (EUROSAT, "mae"): at(STARTS, 93.0, 94.5, 94.7),
    },
}
