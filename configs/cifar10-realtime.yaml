# CIFAR-10 as a shuffled fast stream (Ghunaim et al., 2023), each method at its published rate.
# It needs the tfds extra and a prepared copy; see docs/benchmarks.md.
data: {source: tfds, name: cifar10, shuffle: true}
protocol: {name: realtime, complexity: published, memory: 100}
model:
  name: slim-resnet18
  augment: flip
  mean: [0.4914, 0.4822, 0.4465]
  sd: [0.2023, 0.1994, 0.2010]
method: {name: er}
optimizer: {name: sgd, lr: 0.001, momentum: 0.9, weight_decay: 1e-4}
batch_size: 10
seed: 0
runs:
  - {method.name: er, optimizer.lr: 0.001}
  - {method.name: er-ace, optimizer.lr: 0.001}
  - {method.name: lwf, optimizer.lr: 0.001}
  - {method.name: rwalk, optimizer.lr: 0.001}
  - {method.name: mir, optimizer.lr: 0.005}
  - {method.name: gss, optimizer.lr: 0.005}
  - {method.name: polrs, optimizer.lr: 0.005}
