# Split-CIFAR-100: twenty tasks of five classes, seen once, with a single head.
# It needs the tfds extra and a prepared copy; see docs/class-incremental.md.
data: {source: tfds, name: cifar100, scenario: class-incremental, tasks: 20}
protocol: {name: realtime, memory: 2000}
model:
  name: slim-resnet18
  mean: [0.5071, 0.4865, 0.4409]
  sd: [0.2673, 0.2564, 0.2762]
method: {name: er}
optimizer: {name: sgd, lr: 0.03, momentum: 0, weight_decay: 0}
batch_size: 10
grid:
  method.name: [nbo, er, er-ace, mir, der++]
  seed: [0, 1, 2]
