"""What a run's kNN is worth, in the images that Barlow Twins needs to reach it."""

from statistics import fmean

from small_data_ssl.figures.published import BARLOW_PEAKS


def peak(readings: list[tuple[int, float]]) -> float:
    """The highest mean over 12 epochs, which hold three of the Barlow thesis' readings."""
    return max(fmean(y for e, y in readings if 0 <= epoch - e < 12) for epoch, _ in readings)


def barlow_images(knn: float) -> float | None:
    """Between two published peaks, straight in log(images). None outside them."""
    points = sorted(BARLOW_PEAKS.items())
    for (few, low), (many, high) in zip(points, points[1:], strict=False):
        if low <= knn <= high:
            return few * (many / few) ** ((knn - low) / (high - low))
    return None
