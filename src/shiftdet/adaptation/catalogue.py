"""The terms that a recipe can list. Add an entry to use a term from outside the package."""

from shiftdet.adaptation.consistency import ConsistencySettings
from shiftdet.adaptation.instance import InstanceSettings
from shiftdet.adaptation.nodes import NodeSettings
from shiftdet.adaptation.pixel import PixelSettings
from shiftdet.adaptation.safe import SafeSettings
from shiftdet.adaptation.sgff import SgffSettings
from shiftdet.adaptation.term import TermSettings

TERMS: dict[str, type[TermSettings]] = {
    "pixel": PixelSettings,
    "instance": InstanceSettings,
    "consistency": ConsistencySettings,
    "nodes": NodeSettings,
    "sgff": SgffSettings,
    "safe": SafeSettings,
}
