"""The terms that a recipe can list. Add an entry to use a term from outside the package."""

from shiftdet.adaptation.aggregated import AggregatedSettings
from shiftdet.adaptation.average import AverageSettings
from shiftdet.adaptation.consistency import ConsistencySettings
from shiftdet.adaptation.dino import DinoSettings
from shiftdet.adaptation.hierarchical import HierarchicalSettings
from shiftdet.adaptation.idf import IdfSettings
from shiftdet.adaptation.instance import InstanceSettings
from shiftdet.adaptation.nodes import NodeSettings
from shiftdet.adaptation.pixel import PixelSettings
from shiftdet.adaptation.rescale import RescaleSettings
from shiftdet.adaptation.restyle import RestyleSettings
from shiftdet.adaptation.safe import SafeSettings
from shiftdet.adaptation.sfa import LayerConsistencySettings, SequenceSettings
from shiftdet.adaptation.sgff import SgffSettings
from shiftdet.adaptation.strong import StrongSettings
from shiftdet.adaptation.strong_weak import StrongWeakSettings
from shiftdet.adaptation.teacher import TeacherSettings
from shiftdet.adaptation.term import TermSettings

TERMS: dict[str, type[TermSettings]] = {
    "pixel": PixelSettings,
    "instance": InstanceSettings,
    "consistency": ConsistencySettings,
    "hierarchical": HierarchicalSettings,
    "aggregated": AggregatedSettings,
    "strong_weak": StrongWeakSettings,
    "idf": IdfSettings,
    "sequence": SequenceSettings,
    "layer_consistency": LayerConsistencySettings,
    "nodes": NodeSettings,
    "sgff": SgffSettings,
    "safe": SafeSettings,
    "strong": StrongSettings,
    "average": AverageSettings,
    "restyle": RestyleSettings,
    "rescale": RescaleSettings,
    "teacher": TeacherSettings,
    "dino": DinoSettings,
}
