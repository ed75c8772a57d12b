output: paper
catalog:
  files: galaxies.csv
  id: name
  position: {ra: ra, dec: dec, redshift: z}
  shape: {e1: e1, e2: e2, frame: west-north, kind: shear}
  properties: [colour]
model: {kind: paper}
train: {steps: 6}
measure: {rp_edges: [1, 4, 16], pi_max: 10}
compute: {device: cpu}
