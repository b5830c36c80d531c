# steered_dense, which also learns from its own labels of the target.
detector: {type: dense}
terms: [rescale, restyle, strong, average, pseudo_labels]
restyle: {least_shift: 1.5}
strong: {jitter: 0.2, greyscale: 0.1, blur: 0, erasing: 0}
presets:
  small: {steps: 1200}
