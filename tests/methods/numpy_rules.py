"""Every rule again, in slow float64 NumPy with numerical gradients. Nothing here imports ocljax."""

import copy

import numpy as np
from scipy.optimize import nnls
from scipy.special import log_softmax, softmax

NAMES = ("w1", "b1", "w2", "b2")


def flatten(params):
    return np.concatenate([np.ravel(params[name]) for name in NAMES]).astype(float)


def rows_of(batch):
    return batch.x[batch.mask].astype(float), batch.y[batch.mask]


def joined(*parts):
    return tuple(np.concatenate(column) for column in zip(*parts, strict=True))


def derivative(function, theta):
    nudges = 1e-6 * np.eye(len(theta))
    return np.array([(function(theta + d) - function(theta - d)) / 2e-6 for d in nudges])


def mean(values):
    return values.mean() if len(values) else 0.0


def cosine(a, b):
    return a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-30)


def nearest_in_cone(g0, constraints):
    """By the dual of the quadratic program."""
    normals = np.array([g / (np.linalg.norm(g) or 1) for g in constraints]).T
    return g0 + normals @ nnls(normals, -g0)[0]


class Net:
    """The probe model with SGD: rate 0.03, momentum 0.9."""

    def __init__(self, weights):
        self.theta = flatten(weights.params)
        self.width = len(weights.params["b2"])
        self.mean, self.var, self.momentum, self.rate = np.zeros(3), np.ones(3), 0, 0.03

    def features(self, x, theta=None, train=False):
        w1, b1, _ = np.split(self.theta if theta is None else theta, [6, 9])
        h = x @ w1.reshape(2, 3)
        centre, spread = (h.mean(0), h.var(0)) if train and len(x) else (self.mean, self.var)
        return np.tanh((h - centre) / np.sqrt(spread + 0.1) + b1)

    def outputs(self, x, theta=None, train=False):
        _, w2, b2 = np.split(self.theta if theta is None else theta, [9, 9 + 3 * self.width])
        return self.features(x, theta, train) @ w2.reshape(3, -1) + b2

    def row_losses(self, outputs, y):
        if self.width == 1:
            return (outputs[:, 0] - y) ** 2
        return -log_softmax(outputs, axis=1)[np.arange(len(y)), y] if len(y) else np.zeros(0)

    def gradient(self, rows, train, loss=None):
        x, y = rows
        loss = loss or (lambda outputs: mean(self.row_losses(outputs, y)))
        return derivative(lambda theta: loss(self.outputs(x, theta, train)), self.theta)

    def step(self, rows, gradient=None):
        gradient = self.gradient(rows, train=True) if gradient is None else gradient
        h = rows[0] @ self.theta[:6].reshape(2, 3)
        self.mean, self.var = 0.9 * self.mean + 0.1 * h.mean(0), 0.9 * self.var + 0.1 * h.var(0)
        self.momentum = 0.9 * self.momentum + gradient
        self.theta = self.theta - self.rate * self.momentum

    def row_gradients(self, rows):
        x, y = rows
        return [self.gradient((x[i : i + 1], y[i : i + 1]), train=False) for i in range(len(y))]


class ERM:
    """One step on all the rows drawn: NBO, both ER-FIFOs and ER."""

    def __init__(self, net, seen, length, **settings):
        self.net, self.seen, self.length, self.start = net, set(seen), length, net.theta
        self.updates, self.by_period = 0, False
        vars(self).update(settings)

    def begin(self):
        self.net.momentum, self.by_period = 0, True

    def update(self, position, **draws):
        self.net.step(joined(*draws.values()))

    def served(self):
        return self.net.theta, self.net.mean, self.net.var


class L2Reg(ERM):
    def update(self, position, new):
        self.net.step(new, self.net.gradient(new, True) + self.lbd * (self.net.theta - self.start))


class EWC(ERM):
    def update(self, position, new, retention):
        if self.updates % self.fisher_every == 0:
            self.weight = (
                np.mean(np.square(self.net.row_gradients(retention)), 0) ** self.fisher_power
            )
            self.weight /= self.weight.mean() if self.normalize else 1
        pull = self.lbd * self.weight * (self.net.theta - self.start)
        self.net.step(new, self.net.gradient(new, True) + pull)


class MIR(ERM):
    relative = True

    def update(self, position, new, candidates):
        net, (x, y) = self.net, candidates
        virtual = copy.copy(net)
        virtual.step(new)
        score = net.row_losses(net.outputs(x, virtual.theta), y)
        score -= self.relative * net.row_losses(net.outputs(x), y)
        worst = np.argsort(-score)[:4]
        net.step(joined(new, (x[worst], y[worst])))


class MaxLoss(MIR):
    relative = False


class GEM(ERM):
    def update(self, position, new, recent, regression):
        g0, *constraints = (self.net.gradient(rows, True) for rows in (new, recent, regression))
        self.net.step(new, nearest_in_cone(g0, constraints))


class ACE(ERM):
    def update(self, position, new, replay):
        net, n = self.net, len(new[1])
        absent = np.isin(np.arange(net.width), list(self.seen - set(new[1])))

        def loss(outputs):
            masked = np.where(absent, -np.inf, outputs[:n])
            return mean(net.row_losses(masked, new[1])) + mean(
                net.row_losses(outputs[n:], replay[1])
            )

        net.step(joined(new, replay), net.gradient(joined(new, replay), True, loss))
        self.seen |= set(new[1])


class LwF(ERM):
    teacher = None

    def copy_teacher(self):
        self.teacher, self.classes, self.copied = copy.copy(self.net), list(self.seen), self.updates

    def begin(self):
        super().begin()
        self.copy_teacher()

    def update(self, position, new, replay):
        due = self.teacher is None or self.updates - self.copied == self.teacher_every
        if due and not self.by_period and position >= self.warmup * self.length:
            self.copy_teacher()
        net, (x, y) = self.net, joined(new, replay)

        def distance(outputs):
            if self.teacher is None:
                return 0
            taught = self.teacher.outputs(x)
            if net.width == 1:
                return ((outputs - taught) ** 2).mean()
            p, q = (
                log_softmax(o[:, self.classes] / self.temperature, 1) for o in (taught, outputs)
            )
            return (np.exp(p) * (p - q)).sum(1).mean()

        def loss(outputs):
            return net.row_losses(outputs, y).mean() + self.alpha * distance(outputs)

        net.step((x, y), net.gradient((x, y), True, loss))
        self.seen |= set(y)


class RWalk(ERM):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.F = self.L = self.S = self.mean_S = self.omega = 0 * self.start
        self.checkpoint = self.anchor = self.start

    def renew(self, first):
        self.mean_S = self.S if first else (self.mean_S + self.S) / 2
        self.omega = sum(np.maximum(v, 0) / v.max() for v in (self.F, self.mean_S) if v.max() > 0)
        self.anchor, self.S = self.net.theta, 0 * self.S

    def begin(self):
        super().begin()
        self.renew(first=False)

    def update(self, position, new, replay):
        net, rows, n = self.net, joined(new, replay), self.updates + 1
        before, g = net.theta, net.gradient(rows, train=False)
        on = self.by_period or position >= self.warmup * self.length
        net.step(
            rows, net.gradient(rows, True) + on * 2 * self.lbd * self.omega * (before - self.anchor)
        )
        self.F = g**2 if n == 1 else self.fisher_rate * g**2 + (1 - self.fisher_rate) * self.F
        self.L = self.L - g * (net.theta - before)
        if n % self.score_every == 0:
            self.S = self.S + self.L / (self.F * (net.theta - self.checkpoint) ** 2 / 2 + 2.0**-23)
            self.L, self.checkpoint = 0 * self.L, net.theta
        if n == 1 or (not self.by_period and n % self.anchor_every == 0):
            self.renew(first=n == 1)


class PoLRS(ERM):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.interval = 0
        self.spread(self.net)

    def spread(self, leader):
        self.members, self.merits = [copy.copy(leader) for _ in range(3)], [0, 0, 0]
        for member, factor in zip(self.members, (2, 1, 0.5), strict=True):
            member.rate, member.momentum = leader.rate * factor, 0
        self.net = self.members[1]

    def observe(self, scored):
        x, y = scored
        for i, member in enumerate(self.members):
            out = member.outputs(x)
            gain = -member.row_losses(out, y) if member.width == 1 else out.argmax(1) == y
            self.merits[i] += gain.sum()
        self.net = self.members[max((1, 0, 2), key=self.merits.__getitem__)]

    def update(self, position, new, replay):
        if (interval := position * self.intervals // self.length) > self.interval:
            self.interval = interval
            self.spread(self.net)
        for member in self.members:
            member.step(joined(new, replay))


class GSS(ERM):
    def similarities(self, offered, memory):
        """Each offered row's largest cosine with a memory batch, and the whole batch's."""
        x, y = memory
        starts = range(0, max(len(y) - 3, 1), 4)
        directions = [self.net.gradient((x[i : i + 4], y[i : i + 4]), False) for i in starts]
        gradients = [*self.net.row_gradients(offered), self.net.gradient(offered, False)]
        *rows, whole = (max(cosine(g, d) for d in directions) for g in gradients)
        return (rows if len(y) else [0.1] * len(rows)), whole


class Remembering(ERM):
    """Keeps something for each row, which it knows by its inputs."""

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.kept = {}

    def store(self, stored):
        self.kept |= {tuple(x): self.to_keep(x[None])[0] for x in stored[0]}

    def recall(self, rows):
        return np.array([self.kept[tuple(x)] for x in rows[0]])


class DER(Remembering):
    def to_keep(self, x):
        return self.net.outputs(x)

    def update(self, position, new, dark, replay):
        net, rows, then = self.net, joined(new, dark, replay), self.recall(dark)

        def loss(outputs):
            a, b, c = np.split(outputs, np.cumsum([len(new[1]), len(dark[1])]))
            return (
                mean(net.row_losses(a, new[1]))
                + self.alpha * mean((b - then.reshape(b.shape)) ** 2)
                + self.beta * mean(net.row_losses(c, replay[1]))
            )

        net.step(rows, net.gradient(rows, True, loss))


class IWMS(Remembering):
    """`uniforms` holds the step's random numbers."""

    def to_keep(self, x):
        return self.net.features(x)

    def update(self, position, new, replay, newest, candidates):
        stored, chosen = self.recall(candidates), []
        for i, uniform in enumerate(self.uniforms):
            x = newest[0][i : i + 1]
            alike = np.flatnonzero(candidates[1] == self.net.outputs(x).argmax()) if len(x) else []
            if len(alike):
                weights = [max(cosine(self.net.features(x)[0], stored[j]), 1e-6) for j in alike]
                j = alike[np.searchsorted(np.cumsum(weights), (1 - uniform) * sum(weights))]
                chosen.append(tuple(column[j : j + 1] for column in candidates))
            else:
                chosen.append(tuple(column[i : i + 1] for column in new))
        self.net.step(joined(*chosen, replay))


class AGEM(ERM):
    def update(self, position, new, reference):
        g, r = self.net.gradient(new, True), self.net.gradient(reference, True)
        self.net.step(new, g - (g @ r) / (r @ r) * r if g @ r < 0 else g)


class SLDA(ERM):
    """It keeps every row, and starts again from them. With a shrinkage of 1 it is NCM."""

    shrinkage = 1

    def update(self, position, new):
        self.rows = joined(self.rows, new)

    def scores(self, x):
        f, y = self.net.features(self.rows[0]), self.rows[1]
        means = {label: f[y == label].mean(0) for label in set(y)}
        spread = np.cov(
            [row - means[label] for row, label in zip(f, y, strict=True)], rowvar=False, bias=True
        )
        inverse = np.linalg.inv((1 - self.shrinkage) * spread + self.shrinkage * np.eye(3))
        gaps = np.stack([self.net.features(x) - means[label] for label in range(3)], 1)
        return -np.einsum("rci,ij,rcj->rc", gaps, inverse, gaps) / 2


class EMA(ERM):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.average = super().served()

    def update(self, position, **draws):
        super().update(position, **draws)
        pairs = zip(self.average, super().served(), strict=True)
        self.average = [self.decay * old + (1 - self.decay) * now for old, now in pairs]

    def served(self):
        return self.average


class ShrinkPerturb(ERM):
    """The probe's fresh weights are always those that it started with."""

    last_period = None

    def update(self, position, **draws):
        if self.every:
            due = self.updates > 0 and self.updates % self.every == 0
        else:
            # The stream's batches 5 and 7 are the first to reach into periods 2 and 3.
            period = position if self.by_period else (position >= 5) + (position >= 7)
            due, self.last_period = period != self.last_period, period
        if due:
            self.net.theta = self.shrink * self.net.theta + self.noise * self.start
        super().update(position, **draws)


class Mixture(ERM):
    """Of ER. `net` is the member with the most weight."""

    def __init__(self, net, *arguments, **settings):
        super().__init__(net, *arguments, **settings)
        self.nets, self.losses = [copy.copy(net) for _ in self.rates], np.zeros(len(self.rates))
        for member, rate in zip(self.nets, self.rates, strict=True):
            member.rate *= rate

    def weights(self):
        return softmax(-self.sharpness * (self.losses / (self.losses.min() or 1) - 1))

    def begin(self):
        self.losses *= 0.7
        for member in self.nets:
            member.momentum = 0

    def observe(self, scored):
        (x, y), width = scored, self.net.width
        outputs = np.array([member.outputs(x) for member in self.nets])
        errors = (
            abs(outputs[..., 0] - y) if width == 1 else (softmax(outputs, 2) - np.eye(3)[y]) ** 2
        )
        self.losses *= 0.99 if self.in_real_time else 1
        self.losses += [error.sum() for error in errors]

    def update(self, position, **draws):
        for member in self.nets:
            member.step(joined(*draws.values()))
        self.net = self.nets[self.weights().argmax()]

    def scores(self, x):
        outputs = np.array([member.outputs(x) for member in self.nets])
        if self.net.width == 1:
            return np.tensordot(self.weights(), outputs, 1)
        return np.log(np.tensordot(self.weights(), softmax(outputs, 2), 1))


RULES = {
    **dict.fromkeys(("fbo", "nbo", "er-fifo", "er-fifo-rw", "er-history", "er"), ERM),
    "mir": MIR,
    "maxloss": MaxLoss,
    "gem-pds": GEM,
    "l2reg": L2Reg,
    "ewc": EWC,
    "er-ace": ACE,
    "lwf": LwF,
    "rwalk": RWalk,
    "polrs": PoLRS,
    "gss": GSS,
    "der++": DER,
    "a-gem": AGEM,
    "ncm": SLDA,
    "slda": SLDA,
    "iwms": IWMS,
    "ema": EMA,
    "mixture": Mixture,
    "shrink-perturb": ShrinkPerturb,
}
