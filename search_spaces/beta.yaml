# The slope of SAFE's scale map (CSDA, Eq. 11), over the values of the paper's Table 5.
model: csda_fcos
sweep:
  safe.beta: [5, 10, 15, 20, 25, 30, 40]
# The paper's mAP, from Cityscapes to Foggy Cityscapes.
published:
  safe.beta: {5: 44.1, 10: 44.9, 15: 45.4, 20: 45.8, 25: 45.0, 30: 45.0, 40: 44.6}
