# In neither paper: one method of each, with and without CAGrad, between source-only and the oracle.

overview:
  title: "Overview: what adaptation and CAGrad gain"
  scenarios: [cityscapes_to_foggy]
  voc07: false
  rows:
    - {name: Source-only Faster R-CNN, run: source_only_rcnn}
    - {name: DAF, run: daf, baseline: source_only_rcnn}
    - {name: DAF + CAGrad, run: daf_cagrad, baseline: daf}
    - {name: Source-only FCOS, run: source_only_fcos}
    - {name: CSDA on FCOS, run: csda_fcos, baseline: source_only_fcos}
    - {name: CSDA on FCOS + CAGrad, run: csda_fcos_cagrad, baseline: csda_fcos}
    - {name: Oracle FCOS, run: oracle_fcos, baseline: source_only_fcos}
