"""The terms that a recipe can list. Add an entry to use a term from outside the package."""

from shiftdet.adaptation.consistency import ConsistencySettings
from shiftdet.adaptation.instance import InstanceSettings
from shiftdet.adaptation.pixel import PixelSettings
from shiftdet.adaptation.term import TermSettings

TERMS: dict[str, type[TermSettings]] = {
    "pixel": PixelSettings,
    "instance": InstanceSettings,
    "consistency": ConsistencySettings,
}
