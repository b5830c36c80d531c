# The backbone aligned to a frozen DINOv2, as in DINO Teacher (Lavoie et al. 2025).
detector: {type: fcos}
terms: [strong, average, dino]
presets:
  small: {steps: 1200}
