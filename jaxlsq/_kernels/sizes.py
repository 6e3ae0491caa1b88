"""Every size at which the library changes how it computes.

Code reads them as `sizes.NAME` at the time of use. Those that depend on the platform are in
`Tuning`, at the end. Only the lengths of sums bear on accuracy.
"""

from typing import NamedTuple

MIB = 2**20

# NumPy or compiled code

# Up to this much data, NumPy ends a first rung long before a compilation would.
MODEST_BYTES = 32 * MIB
# JAX arrays are usually fitted again and again, so each of their bytes counts as this many.
JAX_WEIGHT = 32
# Gathering the rows of groups takes most of their time either way, so their bytes count less.
GATHER_WEIGHT = 1 / 32
# With more columns, the time goes to matrix products, which NumPy's BLAS does as fast as XLA.
COMPILED_COLUMNS = 64
# XLA need not copy JAX arrays, so BLAS gains on it only with more columns, through symmetry.
COMPILED_JAX_COLUMNS = 256
# Each compiled program holds up to 400 memory maps, and Linux allows a process 65530 of them.
MAX_PROGRAMS = 128

# Tiles

# A compiled tile of NumPy data is halved while more than this share of the work is repeated.
TILE_WASTE = 1 / 5
# A batch of symbolic length goes this many small tiles at a time, which even one problem pays for.
SYMBOLIC_TILES = 8
# A traced repair takes about this share of its batch at once, which bounds the work on padding.
SECOND_RUNG_SHARE, THIRD_RUNG_SHARE, REWEIGHTING_SHARE = 1 / 16, 1 / 128, 1 / 8
# Each trip of a traced search takes this share of its batch, but at least so many problems.
SETTLING_SHARE, LEAST_SETTLED = 1 / 8, 1024
# The arrays of about p × p numbers that the first rung keeps alive for each problem.
WORKSPACE_MATRICES = 2
# The workspace of fused loops is still recycled by the allocator at this many tiles.
UNTILED_TILES = 8
# Targets that share a design go through QR in blocks of at least this many.
TARGET_BLOCK = 16
# Data of more tiles than this are large, and no step should copy over one such part of them.
SLABBED_TILES = 8
# The vectors of p numbers that the first rung keeps alive for each target.
TARGET_VECTORS = 3
# Factoring a design again costs little beside this many targets for each of its columns.
SLAB_ASPECT = 8
# Compiled row counts are at least MIN_ROWS, and have so many steps in each doubling.
MIN_ROWS, DENSE_ROW_STEPS, GATHERED_ROW_STEPS = 16, 16, 2
# JAX uses a NumPy buffer where it lies only if its address is a multiple of this.
ALIGNMENT = 64
# Under this size, JAX's copy of a buffer costs less than aligning it.
ALIGNED_BYTES = 32 * 2**10
# A tile is mostly one core's work, and past this many threads copying saturates the memory.
MAX_THREADS = 8
# With more columns BLAS runs threads of its own, and ours would only contend with them.
THREADED_COLUMNS = 32

# Lengths of sums

# Rows in one matrix product, and the most that a CPU's library adds one after another. Blocks have
# the second number of rows for each column if that is more, so that adding them up stays cheap.
PRODUCT_ROWS, PRODUCT_ASPECT = 512, 2
# NumPy's rows in one block of a single column and target. Such short sums cost it little more, and
# spare a slope near zero the second rung.
SINGLE_COLUMN_ROWS = 64
# Rows in one block of the gradient of a Newton step. Up to twice as many are left whole.
GRADIENT_ROWS = 64
# Terms that a scatter adds into one slot.
SCATTER_ROWS = 32
# Rows in one block of doubled sums, whose error is this many times eps².
DOUBLED_ROWS = 1024
# Rows in one block of a pass whose rounding does not matter.
SURVEY_ROWS = 4096
# For one problem of up to this many rows, a second pass costs less than the call does.
SHORT_ROWS = 4096
# Rows in a leaf of the QR tree, and the least number for each column, so that merging is cheap.
LEAF_ROWS, LEAF_ASPECT = 1024, 8
# The least and the most rows whose mean is subtracted before summing. In between, they number
# (n / SAMPLE_ROWS)², since longer sums leave less room for the error that a poor shift adds.
SHIFT_SAMPLES, SAMPLE_ROWS = (4, 256), 64
# A product of this many numbers between 1 and 2 stays within float32's range.
MANTISSA_BLOCK = 64

# Kernels

# Up to this many columns, fused loops beat a library's matrix product.
FUSED_COLUMNS = 8
# Under this many rows in all, a library's product is as fast, and compiles much sooner.
MIN_FUSED_ROWS = 4096
# A sum of up to this many products is faster written out than as a reduction.
UNROLLED_TERMS = 16
# Under this many matrices, LAPACK's cost per call is less than that of single columns.
UNROLLED_BATCH = 256
# From this many matrices on, loops across the batch beat a call to LAPACK for each.
ACROSS_BATCH = 64
# Each such loop makes up to this many rows, and is spared the terms of all later ones.
ACROSS_ROWS = 7
# The pairwise products of a shared X are tabulated if they hold at most this many numbers a row.
MAX_TABLE_WIDTH = 4096
# Up to this many columns, BLAS is faster on short blocks, for which it starts no threads.
SHORT_BLOCK_COLUMNS = 32
# BLAS starts no threads, which would contend with ours, for products of up to so many terms.
UNTHREADED_PRODUCT, UNTHREADED_DOT = 2**18, 10_000
# Blocks of fewer rows than this would cost more than those threads do.
PRODUCT_BLOCK = 8
# NumPy inverts a larger triangle by halves, since it would take it for a full matrix.
INVERTED_COLUMNS = 32
# Up to this many entries, a NumPy call costs the same whatever it does.
SMALL_ARRAY = 256
# NumPy stores an array by columns if it has so few of them and so many entries.
BY_COLUMNS, BY_COLUMNS_ENTRIES = 12, 4096
# Up to this many columns, ridge keeps the p × p form however few the rows.
NARROW_RIDGE_COLUMNS = 32
# With more columns, a descent from face to face takes far longer than refinement does.
DESCENDED_COLUMNS = 64

# Groups, windows and streams

# Results up to this size surely fit, and asking the system would slow a small table by a tenth.
UNCHECKED_BYTES = MIB
# Padding groups by this many rows in all costs less than one more tile.
FREE_PADDING = 2**14
# NumPy takes groups this many tiles at a time, since threads must take turns at each small step.
GATHERED_TILES = 2
# Up to this many sums of a group, writing out each product compiles as soon as gathering does.
UNROLLED_SUMS = 32
# Fewer lanes than this do not fill the vector registers.
MIN_LANES = 8
# Scans in one compiled tile, which share the cost of a call, and those that NumPy runs as one.
SCANS_PER_TILE, NUMPY_SCANS = 16, 8
# A trace takes as many series at once as fill this many scans.
SCANS_OF_TABLES = 2
# Keeping blocks whole saves a first pass, which costs as much as this share of idle steps.
WHOLE_BLOCK_WASTE = 1 / 3
# NumPy's time for a small table goes by its steps, so it gets so many lanes, down to this length.
NUMPY_LANES, MIN_LANE_STEPS = 128, 8
# The sums of windows count for this share of their size in the choice to compile.
WINDOW_WEIGHT = 1 / 2
# Up to this many rows, a hard window is cheaper to fit on its own than to build from the tree.
SHORT_WINDOW = 256
# Longer ones are fitted on their own too, and so refined, while all together have this many rows.
GATHERED_ROWS = 2**22
# Rows in a leaf of the tree of windows: about as many as repay a call to LAPACK.
TREE_LEAF = 16
# Triangles of that tree that the host factors at once.
HOST_TREE_TILE = 1024
# A stream's chunk is summarised in slices of this size, so that QR rereads only what is cached.
STREAM_BYTES = 32 * MIB

# Effects and controls

# NumPy takes them out of this many tiles at a time, since each takes several regressions.
ABSORBED_TILES = 8
# Up to this many levels beside the largest factor's, a dense factor repays a slow iteration.
SCHUR_LEVELS = 8192
# It costs about so many steps, and one more for each so many of levels³ / rows.
SCHUR_STEPS, SCHUR_WORK = 10, 1000
# It is not made if that takes over this many products for each row.
SCHUR_PAIRS = 128

# Sparse X

# Up to this many columns it is factored, which then takes seconds and a few hundred megabytes.
FACTORED_COLUMNS = 4096
# Past this value of np², QR takes longer than iterating, which LinearRegression then tries first.
DEAR_QR = 2**24
# However many columns there are, conjugate gradients give up by default after so many steps.
MOST_STEPS = 20_000
# With more than this share of its entries stored, BLAS on dense tiles makes the Gram matrix sooner.
SPARSE_SHARE = 1 / 16
# Terms that its Gram matrix adds one after another, and the least products in a tile of that.
SPARSE_SERIAL, SPARSE_PRODUCTS = 256, 2**20
# However few its entries, so many of its columns may be filled in by a shift.
FILLED_COLUMNS = 16
# A dense tile may have this many rows for each column, however large that makes it.
SPARSE_ASPECT = 4
# The stored entries whose product with a vector is worth a thread.
SPARSE_PART = 2**20

# Frames and labels

# NumPy data are searched for gaps this much at a time, in threads.
SEARCHED_BYTES = 4 * MIB
# So much of a frame is interleaved at once, to stay in the cache, but at least so many rows.
INTERLEAVED_BYTES, INTERLEAVED_ROWS = MIB, 4096
# From this many rows on, their labels are first sought in a sample, and sorted in threads.
MANY_LABELS = 2**17
# That sample takes one row in so many.
LABEL_STRIDE = 13
# Integers that span at most this many values for each row are numbered by a table, not a sort.
DENSE_SPAN = 4


class Tuning(NamedTuple):
    """The sizes that depend on the platform. NumPy goes by those of the CPU."""

    # A tile fits a CPU's last-level cache, yet is worth waking a thread for. On a GPU tiles run
    # one after another, and serve only to bound the memory.
    tile_bytes: int
    # The same for QR, iteration and sandwiches, which keep several copies of the rows.
    repair_bytes: int
    # A search for faces takes this many tiles at a time, since NumPy pays for each small step.
    searched_tiles: int
    # Under this size a tile costs little more than the traced loop that visits it.
    small_tile_bytes: int
    # The least share of its batch that a traced repair takes at once. Each trip makes a GPU wait.
    least_share: float
    # A call from the host has a fixed cost, so it takes up to this many of NumPy's tiles. Each
    # thread holds a copy of them.
    tiles_per_call: int
    # Partial sums of more than this size are added as they come, and not kept.
    stacked_bytes: int
    # Rows in one fused sum. A CPU adds them one after another, and a GPU as a tree.
    serial_rows: int
    # The most rows in one matrix product. Only a CPU's library splits its own sums.
    product_rows: int
    # Sums that one fused loop carries; more than this no longer fit in the registers.
    sums_per_pass: int
    # Up to this many columns, Cholesky runs as loops across the batch.
    across_columns: int
    # Up to this many, so does the SVD. A GPU's library has its own for small matrices.
    jacobi_columns: int
    # From this many columns on, the arithmetic that symmetry saves XLA outweighs the copy it needs.
    symmetric_columns: float
    # Steps in a lane of the window scan. Longer ones hand less on, but fewer of them fit a CPU's
    # cache, and a GPU launches each step. On a CPU, an even number would crowd few cache lines.
    lane: int
    # Loops of up to this many light steps are written out, so that XLA can fuse them.
    unrolled_steps: int
    # The sums of one scan, of which it keeps three, fit a CPU's second-level cache.
    scan_bytes: int
    # Triangles of the tree of windows that a traced loop factors at once.
    tree_tile: int


CPU = Tuning(
    tile_bytes=4 * MIB,
    repair_bytes=MIB,
    searched_tiles=8,
    small_tile_bytes=32 * 2**10,
    least_share=0,
    tiles_per_call=2,
    stacked_bytes=8 * MIB,
    serial_rows=256,
    product_rows=2048,
    sums_per_pass=15,
    across_columns=24,
    jacobi_columns=4,
    symmetric_columns=192,
    lane=33,
    unrolled_steps=1,
    scan_bytes=MIB // 2,
    tree_tile=64,
)
GPU = Tuning(
    tile_bytes=1024 * MIB,
    repair_bytes=256 * MIB,
    searched_tiles=1,
    small_tile_bytes=4 * MIB,
    least_share=1 / 4,
    tiles_per_call=8,
    stacked_bytes=1024 * MIB,
    serial_rows=512,
    product_rows=512,
    sums_per_pass=55,
    across_columns=0,
    jacobi_columns=0,
    symmetric_columns=float("inf"),
    lane=8,
    unrolled_steps=32,
    scan_bytes=512 * MIB,
    tree_tile=16384,
)
# By the name that JAX gives a device's platform. Any other accelerator is taken for a GPU.
BY_PLATFORM = {"cpu": CPU}
