# All six of CSDA's hyperparameters at once: Optuna draws them, ASHA stops the poor trials.
model: csda_fcos
samples: 32
early_stopping: true
set:
  evaluations: 4
sweep:
  safe.beta: {low: 5, high: 40, log: true}
  sgff.lambda_s: {low: 0.002, high: 0.5, log: true}
  sgff.lambda_m: {low: 0.002, high: 0.5, log: true}
  sgff.lambda_l: {low: 0.002, high: 0.5, log: true}
  sgff.omega_1: {low: 0.05, high: 2, log: true}
  safe.omega_2: {low: 0.02, high: 1, log: true}
