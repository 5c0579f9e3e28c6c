# OCL-PDS on the bundled bike rentals: four demand classes, a fortnight a period.
data: {source: bike, task: classification}
protocol: {name: pds, alpha: 0.5, window: 3}
model: {name: mlp, hidden: [64, 64]}
initial: {epochs: 30, batch_size: 32, optimizer: {name: adam, lr: 1e-3}}
method: {name: er-fifo, epochs: 10}
optimizer: {name: adam, lr: 1e-3}
batch_size: 32
seed: 0
grid:
  method.name: [fbo, nbo, er-fifo]
  seed: [0, 1, 2]
