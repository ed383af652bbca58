"""Every threshold by which compare judges, with where it comes from. Errors are NMSEs.

An NMSE is a square: a factor of 4 in it is 2 in amplitude, and one of 100 is one digit.
"""

from ggnb._analysis.measures import type_noise as type_noise
from ggnb._core import ElementType

# Replays

FLOOR = 1e-12  # f32 rounds to (2⁻²⁴)² / 3 = 1e-15; a segment's thousand roundings stay below this
# PyTorch evaluates a recurrence in chunks, from the difference of two running sums of its decay.
# Their rounding grows with each token of a chunk, and none is longer than this.
LONGEST_CHUNK = 256
NO_EFFECT = FLOOR / 100  # two f64 replays from the same values are this near, or nearer
REWRITTEN = 1e-10  # two spellings of a formula, whose constants agree to five digits
OTHER_PASS = 1e-10  # two f32 passes over the same tokens, whose sums differ in order layer on layer
MARGIN = 10  # over a noise that was estimated from one sample of it: three standard deviations
SCORE_ROUNDING = 3e-7  # relative; a head of up to 256 products, summed in turn: 3e-8 · √(256 / 3)
GROSS = 1e-4  # 1% in amplitude, which no later sum dilutes to FLOOR
UNRELATED = 0.5  # unrelated values of one size give 2, and all zeros 1
BETTER = 2  # two errors of one noise, over a few dozen values, differ by less
MUCH_BETTER = 4  # half the amplitude
COLLAPSED = 100  # a digit gained
PARTLY = 10  # a change that takes this much of an error away is worth telling of
SAME_PRODUCT = 1e-6  # 32 features of a PyTorch call, recomputed: f32's noise with cancellation
SAME_SCALING = 1e-8  # a row of a PyTorch norm, fitted; no terms cancel there
SAME_INPUT = 1e-6  # an input that only passed through f16 (5e-8) on its way
ALIKE_INPUT = 1e-2  # an input that is within 10% is taken for the same one, gone wrong
ALIKE_ELEMENT = 1e-2  # relative; bf16, the coarsest float in use, is within 4e-3
ALIKE_RANGE = 1e-3  # or this share of the tensor's range, for elements near 0
COMPUTED = 1e-13  # an f32 input or weight may have been computed, by some tens of operations
FIRST_SHOWS = 1e-6  # of the worst row's squared error; rows before a fault have only FLOOR

# Fitted parameters

NAMED_REACH = 0.3  # how far, relatively, a fit may be from a value that the model names
MOVED_REACH = 1e-2  # or this share of the way that it came, if it ends near 0
FIT_GAIN = 1.5  # a fit also takes up rounding, so the true value may do this much worse
FIT_FLOOR = 3e-14  # and f32's own rounding of the value, in a few dozen operations, more
IMPROVED = 0.9  # a fit that leaves more of the error than this has found nothing
PROBE = 1e-3  # a step for slopes: far above f64's noise, and still linear
CONVERGED = 0.02  # a step that promises to remove less of the error is not taken
SAME_DIGITS = 5  # of a fitted number, since an NMSE of FLOOR is six digits of the values
FEWEST_FITTED = 16  # values; any one number could be made to fit a few
SAME_NUMBER = 1e-6  # relative; a GGUF stores its keys as f32, to seven digits

# Weights

WEIGHT_MARGIN = 8  # a block with one outlier is about six times as noisy as a normal one
ROW_MARGIN = 40  # for the worst of 100,000 rows, which may be outliers throughout
MOST_NOISE = 0.75  # allowed a weight of the coarsest types; at 1, zeros would do as well
NEARLY_ALL = 0.9  # and a single row, or a node of a log
QUIET_ROW = 0.1  # a row is judged as if it had at least this share of the mean energy
SLOPE_SPREAD = 0.6  # quantisers' slopes lie between 1 - NMSE and 1: half of that, and a little
NOISY_REFERENCE = 1 / 3  # of its noise, by which a slope fitted against it leans further to 0
SIGMAS = 5  # chance exceeds it once in two million weights
SLOPE_FLOOR = 1e-6  # of slopes from f32 sums
SLOPE_DIGITS = 200  # a large factor is first tried to within one part in this many
MEAN_SIGMAS = 8  # of a mean's noise, which blocks share,
MEAN_BIAS = 0.1  # but never less than this share of one element's: quantisers are biased
F32_STEP = 1e-7  # relative
EXACT_FIT = 1e-5  # what f32 leaves of a correlation of 1, or of a fitted factor
SHORT_FLOAT = 1e-5  # between the noise of bf16 and that of q8_0
SAME_ELEMENT = 0.02  # relative; a vector's first value, as a cheap test before the full one
ZERO_ELEMENT = 1e-6  # f16 holds nothing smaller to even two digits
SMALL_WEIGHT = 2**20  # values; converters apply functions to vectors, and to a recurrence's decay
ROW_MATCH = 30  # times its noise, for 1 - cos² of a row in its right place
COINCIDENCE = 1e-9  # the chance that two unrelated rows are taken for each other
SOME_ROWS = 0.25  # a weight, or a run of its rows, is traced if this share of it is
TYPICAL_ROW = 0.9  # the quantile of distances that ignores a few damaged rows

# LoRAs

# Merging in a short float rounds small changes away, and so shrinks the fitted scale. Steps of h
# lose (2 / π²) · h² / σ² of a change of size σ at most, and h² is 12 times the rounding's noise.
SWALLOWED = 2.5  # times that noise, over the change's energy
SCALE_UNSEEN = 0.5  # a scale that is known no better, relatively, could be out by a factor of 2
SCALE_ROUGH = 0.05  # and one that is known no better than this has only one sure digit
ABOVE_NOISE = 3  # times the largest squared singular value of noise; SmolLM2's layers reach 1.1
PEAKED = 1.1  # times noise's sum of their squares; one that is ABOVE_NOISE gives 1.2 or more
EVEN_NOISE = 0.02  # two 4-bit types; coarser ones round to 0 so often that errors follow the weight
SPREAD = 0.1  # the median row's share of the mean squared change; at rank 1 it is 0.45

# Two runs

# Of logits about their mean. Rounding activations to 8 bits, as every quantised model does, leaves
# this on SmolLM2. A q8_0 K cache adds next to nothing there, and a q4_0 one 6e-3 to 1e-2.
ROUNDED_LOGITS = 1e-3
COARSE_LOGITS = MUCH_BETTER * ROUNDED_LOGITS  # a sixteenth of their spread: 0.2 in a real model
CACHE_JUMP = 1e-2  # 10% in attention's result; summing thousands of cells in f16 stays below 1e-3
FEWEST_SHARED = 4  # tokens; on fewer, attention and positions hardly show

# Logs and bare arrays

PRINTED = 1.01e-4  # a log prints four decimals
PRINTED_RELATIVE = 2e-6  # and f32 holds about six digits of a large value
PRINTED_SUM = 1e-6  # a sum has six decimals
SUM_ROUNDING = 2e-7  # a sequential f32 sum errs by this times √n, relatively
SUM_SIGMAS = 3
LEAST_SUM = 1e-3  # the size that a sum of values printed as zeros may have
DRIFT = 100  # an inherited error grows by less than a digit from one node to the next
STEP = 3  # and a new one is at least this much above the errors before it
LOOSE = 0.1  # two quantisations, at the first op that rounds: 2-bit types come near it
UNSEEN = 1e-4  # after nodes without a partner, such as attention over an f16 cache
BUILD_UP = 3000  # times one rounding's noise: a few hundred products round, and MARGIN on top
RUN_FLOOR = 1e-6  # a whole f32 model
ARRAY_FLOOR = 1e-4  # a bare array, which may have been through bf16

# Saved logits and embeddings

UNSTATED_TYPE = 1e-2  # llama.cpp's conversion scripts pass a model up to here; q8_0 is well within
PADDED = 0.02  # of a vocabulary, which converters round up or cut to the tokenizer's

_UNBIASED = ("q2_K", "q3_K", "q4", "q5", "iq4")


def type_lean(type: ElementType) -> float:
    """How much further from 1 a type's quantiser may put a weight's slope than its noise does.

    Some clip, and some multiply their scales by a constant: iq3_s comes out 3% too large.
    """
    return 0.0 if type.name.startswith(_UNBIASED) else 2 * type_noise(type)
