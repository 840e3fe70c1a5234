"""The thresholds of the checks. None was tuned on the held-out workloads.

Beyond a `MIN_` or `MAX_` threshold there is a finding. Beyond a `HOPELESS_` one it is an error.
A check without the latter has a fixed severity. Training, in `verdict.py`, overrules both.
"""

# The signal is the std across samples. It is judged just before the last weighted layer.
MIN_SIGNAL = 0.003
HOPELESS_SIGNAL = 1e-4
MAX_SIGNAL = 40
HOPELESS_GROWTH = 300
MIN_SHARE = 0.01  # of the signal in the values' RMS
MIN_TOKEN_SHARE = 0.03  # of the std across positions in the values' RMS

# Shares of a layer's units or values.
MAX_DEAD = 0.85
MAX_SATURATED = 0.5
HOPELESS_SATURATED = 0.7
MAX_COPIES = 0.5

MAX_LEAN = 0.5  # a weight's mean, over its std
LEAN_BY_CHANCE = 6  # a weight's mean, in standard errors
MAX_OF_ONE_FEATURE = 0.99  # one feature's share in the variation of the last hidden layer
HOPELESS_ONE_FEATURE = 0.997

# The gradient's norm at the first layer, over that at the last hidden layer.
MIN_GRADIENT = 0.003
MAX_GRADIENT = 100
MAX_NORMALIZED_GRADIENT = 1000  # in a net with norm layers

# The input of a first layer.
MIN_INPUT = 0.01  # its RMS
MAX_INPUT = 20  # its RMS
MAX_FEATURE_RATIO = 30  # the largest feature's scale over the smallest's, leaving out the rarest
MAX_OFFSET = 10  # the features' means over their variation

# The initial loss may lie above that of the best constant output by this many times it.
HIGH_LOSS = 4
HOPELESS_LOSS = 150

FAR_LABELS = 40  # a distance between labels and output that is too far for a bias to learn
MAX_FLOOR = 0.3  # the share of the possible drop in loss that the last activation may withhold
MAX_FLOOR_OF_A_CLIP = 0.03  # the same, for a rectifier below which the loss would go on falling

# How strongly neighbours along an axis of the data depend on each other.
CLEAR_ORDER = 10  # in standard deviations above chance
ORDER_RATIO = 3  # relative to the other axis

# The brief training that shows whether weights without a gradient get one later.
WAKING_RATE = 0.01  # Adam's learning rate, at which two steps go as far as twenty usual ones
MIN_WAKING_STEPS = 3
MAX_WAKING_STEPS = 12

# The size of a weight's update in one step, over the size of the weight.
MIN_UPDATE = 1e-6  # too small in any run
SLOW_UPDATE = 5e-5  # too small in a run that has stalled
HEALTHY_UPDATE = 1e-3
MAX_UPDATE = 0.02  # too large in a run that has gone wrong
WILD_UPDATE = 0.1  # too large in any run

MIN_STEPS_TO_STALL = 100  # before that, a run may just not have begun to learn
MAX_ORDER = 6  # the variance between batches, over that between random ones
MAX_SCALE = 2.5  # the factor between the inputs' spread in training and outside it
MAX_SHRINKAGE = 0.5  # the share of their size that weights may lose in a run that does not learn
