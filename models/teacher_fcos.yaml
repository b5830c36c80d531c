# A mean teacher in the manner of ALDI++ (Kay et al. 2025), on FCOS.
detector: {type: fcos}
terms: [strong, average, teacher]
presets:
  small: {steps: 1200}
