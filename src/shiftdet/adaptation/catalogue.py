"""The terms that a recipe can list. Add an entry to use a term from outside the package."""

from shiftdet.adaptation.augmentation.rescale import RescaleSettings
from shiftdet.adaptation.augmentation.restyle import RestyleSettings
from shiftdet.adaptation.augmentation.strong import StrongSettings
from shiftdet.adaptation.csda.nodes import NodeSettings
from shiftdet.adaptation.csda.safe import SafeSettings
from shiftdet.adaptation.csda.sgff import SgffSettings
from shiftdet.adaptation.daf.consistency import ConsistencySettings
from shiftdet.adaptation.daf.instance import InstanceSettings
from shiftdet.adaptation.daf.pixel import PixelSettings
from shiftdet.adaptation.idf.losses import IdfSettings
from shiftdet.adaptation.maf.aggregated import AggregatedSettings
from shiftdet.adaptation.maf.hierarchical import HierarchicalSettings
from shiftdet.adaptation.self_training.dino import DinoSettings
from shiftdet.adaptation.self_training.ema import EmaSettings
from shiftdet.adaptation.self_training.labeller import LabellerSettings
from shiftdet.adaptation.self_training.pseudo_labels import PseudoLabelSettings
from shiftdet.adaptation.self_training.teacher import TeacherSettings
from shiftdet.adaptation.sfa import LayerConsistencySettings, SequenceSettings
from shiftdet.adaptation.swda import StrongWeakSettings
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
    "average": EmaSettings,
    "restyle": RestyleSettings,
    "rescale": RescaleSettings,
    "teacher": TeacherSettings,
    "dino": DinoSettings,
    "labeller": LabellerSettings,
    "pseudo_labels": PseudoLabelSettings,
}
