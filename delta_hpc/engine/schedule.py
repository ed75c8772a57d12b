"""Which galaxies each step uses, when to validate, and when to stop.

A step uses one of `parts` equal runs of the training rows. All of it follows from the settings,
the seed and the validation losses, never from ranks or tiles.
"""

from dataclasses import dataclass

import numpy as np

PAPER_STEPS = 2000
SMALLEST_PART_ROWS, TYPICAL_PART_ROWS = 2**12, 2**15
TYPICAL_PARTS = 32
GROWTH = 4
PATIENCE_STEPS = 48
LAST_STEPS = 2  # at least so many use all galaxies
MIN_GAIN = 0.002  # of the loss: a smaller improvement does not extend training
MOST_STEPS = 5000


@dataclass(frozen=True)
class Recipe:
    paper: bool
    growing: bool
    steps: int | None  # None: until validation stops improving
    pretrain_steps: int
    seed: int

    @classmethod
    def of(
        cls, kind: str, schedule: str, steps: int | str, pretrain: int | str, seed: int
    ) -> "Recipe":
        fixed = None if isinstance(steps, str) else steps
        if kind != "paper":
            return cls(False, schedule != "full-batch", fixed, 0, seed)
        fixed = fixed or PAPER_STEPS
        return cls(True, False, fixed, fixed if isinstance(pretrain, str) else pretrain, seed)

    def first_parts(self, rows: int) -> int:
        if not self.growing or (self.steps or MOST_STEPS) <= LAST_STEPS:
            return 1
        parts = max(min(rows // SMALLEST_PART_ROWS, TYPICAL_PARTS), rows // TYPICAL_PART_ROWS, 1)
        return 1 << parts.bit_length() - 1


@dataclass
class Schedule:
    """The position in a training. Its fields are what a checkpoint keeps."""

    parts: int
    step: int = 0  # updates done, pre-training included
    grown_at: int = 0
    improved_at: int = 0
    lowest_loss: float | None = None
    finished: bool = False

    def part(self, recipe: Recipe) -> int:
        epoch, turn = divmod(self.step - self.grown_at, self.parts)
        rng = np.random.default_rng([recipe.seed, self.parts, epoch])
        return int(rng.permutation(self.parts)[turn])

    def pretraining(self, recipe: Recipe) -> bool:
        return self.step < recipe.pretrain_steps

    def out_of_steps(self, recipe: Recipe) -> bool:
        return self.step >= recipe.pretrain_steps + (recipe.steps or MOST_STEPS)

    def validates(self, recipe: Recipe) -> bool:
        """Twice a pass, or every 64 steps: validation then costs a few percent."""
        every = min(max(1, self.parts // 2), 64)
        return (self.step - self.grown_at) % every == 0 or self.out_of_steps(recipe)

    def _grow(self, parts: int) -> None:
        if parts < self.parts:
            self.parts, self.grown_at = max(1, parts), self.step

    def advance(self, recipe: Recipe, validation_loss: float | None) -> None:
        """After an update. The loss, if there is one, is that of the weights before it."""
        if validation_loss is not None:
            lowest = self.lowest_loss
            if lowest is None or validation_loss < lowest - MIN_GAIN * abs(lowest):
                self.lowest_loss, self.improved_at = validation_loss, self.step
        stalled = self.step - max(self.improved_at, self.grown_at)
        self.step += 1
        # Whatever validation says, the last steps are kept for the larger parts.
        total = recipe.steps or MOST_STEPS
        left = total - self.step
        if recipe.steps is None and validation_loss is not None:
            patience = max(LAST_STEPS - 1, self.parts // 2)
            if stalled >= (
                patience if self.grown_at else max(PATIENCE_STEPS, self.improved_at // 5)
            ):
                self.finished = self.parts == 1
                self._grow(self.parts // GROWTH)
        if left <= max(LAST_STEPS, total // 100):
            self._grow(1)
        elif left == total // 8:
            self._grow(self.parts // GROWTH)
