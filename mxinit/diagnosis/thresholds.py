"""The numbers at which the checks name a cause. None was chosen on the workloads set aside."""

# The signal is the std across samples. "At the end" is just before the last weighted layer.
LEAST_SIGNAL, HOPELESS_SIGNAL = 0.003, 1e-4  # from a warning, and from an error
MOST_SIGNAL, HOPELESS_GROWTH = 40, 300
LEAST_SHARE = 0.01  # of the signal in the values' RMS
LEAST_TOKEN_SHARE = 0.03  # of the std across positions in the values' RMS

MOST_DEAD = 0.85
MOST_SATURATED = 0.5
HOPELESS_SATURATED = 0.7
MOST_COPIES = 0.5
MOST_LEAN, LEAN_BY_CHANCE = 0.5, 6  # a weight's mean: over its std, and in standard errors
MOST_OF_ONE_FEATURE, HOPELESS_ONE_FEATURE = 0.99, 0.997  # its share in the variation at the end

# The gradient's norm at the start, over that at the end.
LEAST_GRADIENT = 0.003
MOST_GRADIENT = 100
MOST_NORMALIZED_GRADIENT = 1000

# What a first layer reads.
LEAST_INPUT, MOST_INPUT = 0.01, 20  # its RMS
MOST_FEATURE_RATIO = 30  # the largest feature's scale over the smallest's, leaving out the rarest
MOST_OFFSET = 10  # the features' means over their variation

# The loss at the start may lie above that of the best constant output by this many times it.
HIGH_LOSS, HOPELESS_LOSS = 4, 150
FAR_LABELS = 40  # the distance from the output at which a bias no longer gets there
MOST_FLOOR = 0.3  # the share of the possible drop in loss that the last activation may withhold
MOST_FLOOR_OF_A_CLIP = 0.03  # the same, for a rectifier below which the loss would go on falling

# The order along an axis of the data: in standard deviations above chance, and over the other's.
CLEAR_ORDER, ORDER_RATIO = 10, 3

WAKING_RATE = 0.01  # of Adam, which in two steps gets as far as a run does in twenty
LEAST_WAKING_STEPS, MOST_WAKING_STEPS = 3, 12

# A run: the size of a weight's update in one step, over the size of the weight.
LEAST_UPDATE, SLOW_UPDATE, HEALTHY_UPDATE, MOST_UPDATE, WILD_UPDATE = 1e-6, 5e-5, 1e-3, 0.02, 0.1
LEAST_STEPS_TO_STALL = 100  # before that, a run may just not have begun to learn
MOST_ORDER = 6  # the variance between batches, over that between random ones
MOST_SCALE = 2.5  # the factor between the inputs' spread in training and outside it
MOST_SHRINKAGE = 0.5  # the share of their size that weights may lose in a run that does not learn
