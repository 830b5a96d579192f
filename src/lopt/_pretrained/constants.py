"""The tuned numbers of `AutoSoap`'s hand-written rule, grouped by what they govern.

The weights of `lopt.pretrained("v3")` were meta-trained as corrections to these values, and the
shapes of stored states depend on those under "Memory". Two kinds of number stay where they are
used: guards against rounding and division by zero, and the centring and clipping that define the
learned corrections' inputs in `control.py`.

Read each as `constants.NAME` at the place of use, so that a test or a benchmark can patch it.
"""

# --- The schedule (rate_schedule.py) ---

# The length of run, in steps, whose schedule starts at 1.
REFERENCE_HORIZON = 1000
# The horizon is the length of run that the rate is chosen for. A longer run starts with this one.
STARTING_HORIZON = 1000
# It then grows to this many times the steps so far, until it is the run's own length.
HORIZON_PER_STEP = 8
# The length of the warm-up at the start of a run.
WARM_UP_STEPS = 20
# A later warm-up lasts for the steps so far over this number, if that is longer.
WARM_UP_ELAPSED_DIVISOR = 10
# No warm-up lasts for longer than one step plus the steps left over this number.
WARM_UP_REMAINING_DIVISOR = 5

# --- The rate (control.py) ---

# The rate before the schedule and all other factors.
BASE_RATE = 0.079
# The rate goes as this power of a matrix's own size.
OWN_SIZE_POWER = 0.75
# Is added to the own size, so that a matrix of zeros can start to move.
OWN_SIZE_FLOOR = 0.08
# The range of RMS · √fan under the usual initialisations. Outside it, the rate follows that size.
USUAL_SIZES = 0.58, 1.0
# Stands in for the fan of a vector or an embedding table.
VECTOR_FAN = 64
# What the `sparsity` input adds to the logarithm of the rate, for each unit.
SPARSITY_GAIN = 0.6
# What the `noise` input takes from the logarithm of the rate, for each unit.
NOISE_PENALTY = 0.3

# --- The rate of a trained model (control.py) ---

# A trained matrix's rate is multiplied by this over the mean fan of the trained layers.
TRAINED_FAN = 15
# The most that the logarithm of that factor can be.
MAX_TRAINED_LOG_FACTOR = -1.5
# Divides a convolution's fan in that mean. A trained convolutional network needs longer steps than
# a trained transformer can bear.
KERNEL_FAN_DIVISOR = 4
# What a unit of `inflation` takes from the logarithm of the rate, if the model has no new head.
INFLATION_PENALTY = 0.3
# What each unit of the `agreement` input adds to that penalty.
INFLATION_PENALTY_PER_AGREEMENT = 6
# The most that signs of overfitting can take from the logarithm of the rate.
MAX_OVERFITTING_PENALTY = 4

# --- Weight decay (control.py, rule.py) ---

# The decay for each step, before the schedule, is this over √(REFERENCE_HORIZON · horizon).
BASE_DECAY = 0.6
# The largest share of a matrix that this decay can take in one step. The user's is added to it.
MAX_DECAY = 0.2

# --- Running means (control.py, rule.py, direction.py) ---

# The number of steps that the momentum remembers, in a run of `TYPICAL_HORIZON`.
MOMENTUM_STEPS = 6
# The length of a typical run in meta-training.
TYPICAL_HORIZON = 400
# The momentum's memory grows as this power of the horizon.
MOMENTUM_HORIZON_POWER = 0.4
# The momentum remembers at most the steps left over this number.
MOMENTUM_REMAINING_DIVISOR = 2
# The number of steps that the second moments remember.
MEMORY_STEPS = 15
# The learned correction can add to that at most the horizon over this number.
MEMORY_HORIZON_DIVISOR = 4
# The running means of the signals remember the horizon over this number.
SIGNALS_HORIZON_DIVISOR = 15
# The least and the most weight that the newest step has in them, before Adam's bias correction.
SIGNALS_SHARE_RANGE = 0.002, 0.3
# The weight of the newest step in `Progress.repetition`.
REPETITION_SHARE = 0.05
# `Progress.shrinkage` is measured only once the step is past the horizon over this number.
SHRINKAGE_START_DIVISOR = 8

# --- The learned corrections (control.py) ---

# The hyperparameters that are corrected, in the order of the weights' rows. Each has what a weight
# of 1 adds to its logarithm, and then the least and the most that can be added.
HYPERPARAMETERS = {
    "rate": (1.0, -4.0, 2.5),
    "momentum": (1.5, -2.0, 2.5),
    "memory": (2.0, -1.0, 4.0),
    "decay": (2.5, -6.0, 4.5),
}

# --- Convergence without noise (control.py) ---

# The values of `Progress.repetition` at which the decay is gone, the learned corrections are gone,
# and the rate has risen in full.
REPETITION_LIMITS = 0.2, 0.3, 0.45
# Each of those changes starts this far below its limit.
REPETITION_RAMP = 0.1
# What the full rise adds to the logarithm of the rate.
NOISELESS_LOG_GAIN = 2
# The decay is also gone once later steps undo this share of each step.
CANCELLATION_LIMIT = 0.55
# It starts to fade this far below that limit.
CANCELLATION_RAMP = 0.2
# A softmax model is exempt from these changes once the `memorising` input passes this value.
MEMORISING_THRESHOLD = 2
# How much of that exemption each further unit of the input gives.
MEMORISING_SLOPE = 0.3
# A vector's gradient counts as summing to zero, as that of a softmax's bias does, if its mean times
# its fan is less than this share of its RMS.
SOFTMAX_TOLERANCE = 0.02

# --- Clipping (rule.py, direction.py) ---

# A gradient is scaled down to at most this many times the RMS of the recent ones.
MAX_SPIKE = 4.0
# A step's concentration is the geometric mean of the matrix's sides over the step's rank. It is
# about this in narrow layers, and a wide layer's step is shortened if it is more.
USUAL_CONCENTRATION = 10

# --- The direction (direction.py) ---

# The newest gradient's share in a step. The momentum has the rest.
NEWEST_GRADIENT_SHARE = 0.1
# Is added to the second moments, relative to their mean, before a step is divided by their root.
WHITENING_DAMPING = 1e-6
# A step is also multiplied by this power of the relative eigenvalues, so the directions of small
# ones get longer steps than whitening alone would give.
EXTRA_EIGENVALUE_POWER = -0.08
# Is added to the relative eigenvalues before that power is taken.
EXTRA_POWER_DAMPING = 0.01

# --- The eigenvectors (direction.py, bases.py) ---

# The eigenvectors are refreshed after each of this many first steps.
FIRST_REFRESHES = 4
# The steps between later refreshes. All three periods are prime, so that a tensor with a gradient
# at only every other step is refreshed too.
REFRESH_PERIOD = 7
# A matrix is large if both its sides are this long. Refreshing is then much of the cost of a step.
LARGE_SIDE = 256
# A large matrix's period in its first `SETTLING_STEPS`, and its period after them.
LARGE_EARLY_PERIOD, LARGE_LATE_PERIOD = 19, 41
# The number of first steps, in which the eigenvectors change fastest.
SETTLING_STEPS = 120
# A large matrix's signals are measured on one in this many of its rows and of its columns.
LARGE_SAMPLE_STRIDE = 5
# In a refresh, new samples make up at least period / (period + this number) of the covariance.
COVARIANCE_MEMORY_STEPS = 20
# The momentum's share of those samples if the gradients are pure noise. The gradient has the rest.
MOMENTUM_SAMPLE_SHARE = 0.5
# What a unit of `Progress.repetition`, of either sign, takes from that share.
MOMENTUM_SAMPLE_SLOPE = 5
# Is added to one side's relative eigenvalues where they whiten the other side's covariance.
COVARIANCE_DAMPING = 1e-3
# The shift of the QR algorithm is this over the squared number of gradients so far.
EARLY_QR_SHIFT = 0.1
# Eigenvalues are sorted by their logarithms, rounded to 1 over this number.
SORTING_RESOLUTION = 4

# --- Telling trained matrices from new ones (trained.py, control.py, moments.py) ---

# The test looks at no more than this many rows and columns of a matrix.
TRAINED_SAMPLE_SIDE = 256
# The evidence, in standard deviations, that marks a matrix as trained if others are too.
CLEAR_EVIDENCE = 5
# The evidence that marks a matrix as trained in any model.
CONCLUSIVE_EVIDENCE = 12
# A model is trained if more than this weighted share of its matrices have clear evidence.
TRAINED_MODEL_SHARE = 0.5
# It has a trained part if more than this share do.
PARTLY_TRAINED_SHARE = 0.1
# An embedding table's weight in those shares, relative to that of a layer of the same fan.
TABLE_VOTE = 1e-3
# A convolution with a window and fewer entries than this is a network's first, so is not its head.
LARGEST_STEM = 1024

# --- Memory (moments.py) ---

# The default of `max_side`: the longest side that is rotated whole, and not in blocks.
MAX_SIDE = 8192
# A matrix's longer side is rotated only if it is at most this long, or at most twice the shorter.
MAX_LONG_SIDE = 800
# The smallest block in which a side is rotated, unless the side itself is shorter.
SMALLEST_BLOCK = 4
# The numbers that a matrix may keep for each of its entries, beside its momentum.
STATE_COPIES = 3
# A matrix with more entries than this is huge.
HUGE_MATRIX_ENTRIES = 2**22
# What a huge matrix has in place of `STATE_COPIES`.
HUGE_STATE_COPIES = 1

# --- Stacking (jax_stacks.py, lopt.torch) ---

# Tensors of one shape are joined in a stack, which takes fewer operations to update. Beyond this
# many parameters, the copies would cost a CPU more time and memory than that saves: with no limit,
# an update of twelve matrices of 512 by 256 takes 1.5 times as long.
LARGEST_STACK = 2**18
# The same limit for an accelerator, which pays more for each operation and less for each copy.
LARGEST_STACK_ON_ACCELERATOR = 2**25
