"""The detectors that a recipe can name as `detector.type`."""

from shiftdet.detectors.detector import DetectorSettings
from shiftdet.detectors.detr import DetrSettings
from shiftdet.detectors.faster_rcnn import FasterRcnnSettings
from shiftdet.detectors.fcos import FcosSettings

DETECTORS: dict[str, type[DetectorSettings]] = {
    settings.type: settings for settings in (FasterRcnnSettings, FcosSettings, DetrSettings)
}
