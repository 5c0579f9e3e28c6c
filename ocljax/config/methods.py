"""The methods that a config can name, with their `-pl` and `-fm` forms and their notation."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from ocljax.config.choices import Choice, Entry, choose
from ocljax.config.estimators import retrain
from ocljax.config.protocols import PROTOCOLS, ProtocolEntry
from ocljax.config.user_code import load_factory, source_fingerprint
from ocljax.core.errors import InputError, unknown
from ocljax.core.method import Method
from ocljax.core.settings import Epochs, settings_of
from ocljax.methods.a_gem import a_gem
from ocljax.methods.class_means import ncm, slda
from ocljax.methods.der import der_pp
from ocljax.methods.ema import ema
from ocljax.methods.er import er
from ocljax.methods.er_ace import er_ace
from ocljax.methods.erm import er_fifo, er_fifo_rw, er_history, fbo, nbo
from ocljax.methods.ewc import ewc
from ocljax.methods.gem import gem_pds
from ocljax.methods.gss import gss
from ocljax.methods.iwms import iwms
from ocljax.methods.l2reg import l2reg
from ocljax.methods.lwf import lwf
from ocljax.methods.mir import maxloss, mir
from ocljax.methods.mixture import mixture
from ocljax.methods.polrs import polrs
from ocljax.methods.pseudo_label import pseudo_label
from ocljax.methods.rwalk import rwalk
from ocljax.methods.shrink_perturb import shrink_perturb
from ocljax.protocols.pds.oracle import iid_offline


@dataclass(frozen=True, eq=False, kw_only=True)
class MethodEntry(Entry):
    """A method's factory.

    Attributes:
        label: Its name in the papers.
        notation: The settings that follow the label there, in order.
        published: Its complexity in the real-time paper.
        defaults: For each protocol, the default settings that differ from the factory's own.
        is_oracle: Whether the factory returns a protocol of its own in place of an update rule.
        resolver: For a method without a network, the import path of its `RunSpec` builder.
    """

    label: str
    notation: tuple[str, ...] = ("epochs",)
    published: Fraction | None = None
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    diagnostics: tuple[str, ...] = ("loss",)
    needs_images: bool = False
    is_oracle: bool = False
    resolver: str | None = None

    @property
    def has_update(self) -> bool:
        return not (self.is_oracle or self.resolver)


METHODS = {
    "fbo": MethodEntry(fbo, label="FBO", notation=()),
    "iid-offline": MethodEntry(
        iid_offline,
        ("batch_size", "schedule", "alpha"),
        label="i.i.d. offline",
        notation=(),
        is_oracle=True,
    ),
    "nbo": MethodEntry(nbo, label="NBO"),
    "er-fifo": MethodEntry(er_fifo, label="ER-FIFO"),
    "er-fifo-rw": MethodEntry(er_fifo_rw, label="ER-FIFO-RW"),
    "er-history": MethodEntry(er_history, label="ER-History", notation=("epochs", "max_steps")),
    "mir": MethodEntry(
        mir,
        label="MIR",
        notation=("epochs", "kr_size"),
        published=Fraction(5, 2),
        defaults={"realtime": {"kr_size": 5}},
    ),
    "maxloss": MethodEntry(maxloss, label="MaxLoss", notation=("epochs", "kr_size")),
    "gem-pds": MethodEntry(gem_pds, label="GEM-PDS", notation=("epochs", "kr_size")),
    "l2reg": MethodEntry(l2reg, label="L2Reg", notation=("epochs", "lbd")),
    "ewc": MethodEntry(
        ewc,
        label="EWC",
        notation=("epochs", "lbd", "kr_size"),
        # Streams use SGD, which overshoots a stiff penalty that Adam would scale down.
        defaults={"realtime": {"lbd": 0.01}},
    ),
    "er": MethodEntry(er, label="ER", published=Fraction(1)),
    "er-ace": MethodEntry(er_ace, label="ER-ACE", published=Fraction(1)),
    "lwf": MethodEntry(lwf, label="LwF", published=Fraction(4, 3)),
    "rwalk": MethodEntry(rwalk, label="RWalk", published=Fraction(2)),
    "polrs": MethodEntry(
        polrs,
        label="PoLRS",
        notation=(),
        published=Fraction(3),
        diagnostics=("loss", "rate_factor"),
    ),
    "gss": MethodEntry(gss, label="GSS", notation=(), published=Fraction(6)),
    "der++": MethodEntry(der_pp, label="DER++", notation=("epochs", "alpha", "beta")),
    "a-gem": MethodEntry(a_gem, label="A-GEM", notation=("epochs", "kr_size")),
    "ncm": MethodEntry(ncm, label="NCM", notation=()),
    "slda": MethodEntry(slda, label="SLDA", notation=()),
    "iwms": MethodEntry(iwms, label="IWMS", notation=("epochs", "kr_size")),
    # A wrapper's diagnostics are its base's, which tracing finds.
    "ema": MethodEntry(ema, label="EMA", notation=(), diagnostics=()),
    "mixture": MethodEntry(mixture, label="Mixture", notation=(), diagnostics=()),
    "shrink-perturb": MethodEntry(
        shrink_perturb,
        label="Shrink-Perturb",
        notation=(),
        diagnostics=(),
        # A config's real-time stream is one long period.
        defaults={"realtime": {"every": 200}},
    ),
}

RETRAIN = MethodEntry(
    retrain, label="Retrain", notation=(), resolver="ocljax.runner.retrain:retrain_spec"
)
"""Apart from the others, because it trains no network."""

SUFFIXES = ("-pl", "-fm")
_NUMBER = r"\d+\.?\d*(?:e[-+]?\d+)?"
_NOTATION = re.compile(rf"(?P<name>.+?)(?P<numbers>(?:-{_NUMBER})*)")


def method_entry(name: str) -> MethodEntry:
    if name in METHODS:
        return METHODS[name]
    if name == "retrain":
        return RETRAIN
    if name.endswith(SUFFIXES):
        base = name[:-3]
        if base in ("fbo", "iid-offline", "retrain"):
            raise InputError(
                f"{name} does not exist, because {base} learns nothing from unlabelled rows. "
                f"Use {base}, or a method that trains, such as nbo{name[-3:]}."
            )
        return _with_pseudo_labels(method_entry(base), name[-3:])
    if ":" in name:
        return user_method(load_factory(name))
    raise unknown("method", name, [*METHODS, "retrain"])


@functools.cache
def user_method(factory: Callable[..., Any]) -> MethodEntry:
    named = factory.func if isinstance(factory, functools.partial) else factory
    label = getattr(named, "__name__", type(named).__name__)
    return MethodEntry(factory, label=label, notation=(), code=source_fingerprint(factory))


@functools.cache
def _with_pseudo_labels(base: MethodEntry, suffix: str) -> MethodEntry:
    """The entry of `base` with the suffix `-pl` (pseudo-labels) or `-fm` (FixMatch).

    The wrapper's and the base's settings form one flat set, with `epochs_r` for the base's
    `epochs`.
    """

    def factory(**given: Any) -> Method:
        own = {setting.name: setting.default for setting in settings} | given
        epochs_v, epochs_r, threshold = map(own.pop, ("epochs_v", "epochs_r", "threshold"))
        method = dataclasses.replace(base.factory(**own), epochs=epochs_r)
        if suffix == "-pl":
            return pseudo_label(method, epochs_v, threshold=threshold)
        from ocljax.models.image.augment import strong_augment, weak_augment

        return pseudo_label(
            method, epochs_v, threshold=threshold, weak=weak_augment, strong=strong_augment
        )

    wrapper = settings_of(pseudo_label)
    settings = [
        wrapper["epochs_v"],
        dataclasses.replace(wrapper["epochs_v"], name="epochs_r", annotation=Epochs, default=10),
        *(setting for name, setting in base.settings.items() if name != "epochs"),
        wrapper["threshold"],
    ]
    keyword = inspect.Parameter.KEYWORD_ONLY
    factory.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(s.name, keyword, default=s.default, annotation=s.annotation)
            for s in settings
        ]
    )
    return MethodEntry(
        factory,
        code=base.code,
        diagnostics=base.diagnostics,
        label=base.label + suffix.upper(),
        notation=("epochs_v", "epochs_r", *(name for name in base.notation if name != "epochs")),
        needs_images=suffix == "-fm",
    )


def parse_notation(text: str) -> tuple[str, dict[str, Any]]:
    """Parse the paper's notation into a name and settings. Trailing numbers are optional."""
    match = _NOTATION.fullmatch(text.strip().lower())
    if ":" in text or not match:
        return text, {}
    name = re.sub(r"-(pl|fm)-rw$", r"-rw-\1", match["name"]).replace("i.i.d. ", "iid-")
    numbers = re.findall(_NUMBER, match["numbers"])
    order = method_entry(name).notation
    if len(numbers) > len(order):
        form = "-".join([method_entry(name).label, *order])
        raise InputError(f"'{text}' has too many numbers. Write it as {form}.")
    values = (int(number) if number.isdigit() else float(number) for number in numbers)
    return name, dict(zip(order, values, strict=False))


def notation(method: Choice) -> str:
    """The method's name in the OCL-PDS paper's notation, such as `EWC-5-0.1-4`."""
    entry = method.entry
    return "-".join([entry.label, *(str(method[setting]) for setting in entry.notation)])


def build_method(method: Choice) -> Method:
    built = method.build()
    if not isinstance(built, Method):
        raise InputError(f"{method.name} returned {built!r}, not an ocljax.Method.")
    return built


def refusal(method: Choice, protocol: ProtocolEntry, memory: int | None = None) -> str | None:
    """The reason why a method cannot run under a protocol, or None if it can."""
    if method.entry.is_oracle:
        return None if protocol.by_period else "it trains a new model for each period"
    return protocol.refusal(build_method(method), memory)


def protocols_of(name: str) -> list[str]:
    """The names of the protocols that accept a registered method at its default settings."""
    entry, base = method_entry(name), choose("method", "nbo", METHODS["nbo"], {})
    bases = {key: base for key, setting in entry.settings.items() if setting.annotation is Method}
    method = choose("method", name, entry, bases)
    return [key for key, protocol in PROTOCOLS.items() if not refusal(method, protocol)]


def published_complexity(method: Choice) -> Fraction | None:
    return method.entry.published and method.entry.published * Fraction(method.get("steps") or 1)
