# Real-time evaluation on the bundled bike rentals: four demand classes, ten hours a batch.
data: {source: bike, task: classification}
protocol: {name: realtime, complexity: published, memory: 1000}
model: {name: mlp, hidden: [64, 64]}
method: {name: er}
optimizer: {name: sgd, lr: 0.02, momentum: 0.9}
batch_size: 10
seed: 0
grid:
  method.name: [er, er-ace, lwf, rwalk, mir, polrs, gss]
  seed: [0, 1, 2]
