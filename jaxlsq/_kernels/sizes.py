"""Every size at which the library changes how it computes.

The sizes suit a CPU's caches and registers. Code reads them as `sizes.NAME` at the time of use,
but a module's `Work` constants take theirs on import.
Only those under "Lengths of sums" bear on accuracy.
"""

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
# Each compiled program holds up to 400 memory maps, and Linux allows a process 65530 of them.
MAX_PROGRAMS = 128

# Tiles

# A tile fits the last-level cache, yet is worth waking a thread for.
TILE_BYTES = 4 * MIB
# The same for QR and iteration, which keep several copies of the rows.
REPAIR_BYTES = MIB
# A call from the host costs a tenth of a millisecond, so a compiled tile is up to this many times
# larger. It is halved, down to the plain size, while more than this share of the work is repeated.
TILES_PER_CALL, TILE_WASTE = 4, 1 / 5
# Under this size a tile costs little more than the traced loop that visits it.
SMALL_TILE_BYTES = 32 * 2**10
# A traced repair takes about this share of its batch at once, which bounds the work on padding.
SECOND_RUNG_SHARE, THIRD_RUNG_SHARE, REWEIGHTING_SHARE = 1 / 16, 1 / 128, 1 / 8
# The arrays of about p × p numbers that the first rung keeps alive for each problem.
WORKSPACE_MATRICES = 2
# The workspace of fused loops is still recycled by the allocator at this many tiles.
UNTILED_TILES = 8
# Targets that share a design go through QR in blocks of at least this many.
TARGET_BLOCK = 16
# Partial sums of more than this size are added as they come, and not kept.
STACKED_BYTES = 8 * MIB
# Compiled row counts are at least MIN_ROWS, and have so many steps in each doubling.
MIN_ROWS, DENSE_ROW_STEPS, GATHERED_ROW_STEPS = 16, 16, 2
# JAX uses a NumPy buffer where it lies only if its address is a multiple of this.
ALIGNMENT = 64
# A tile is mostly one core's work, and past this many threads copying saturates the memory.
MAX_THREADS = 8
# With more columns BLAS runs threads of its own, and ours would only contend with them.
THREADED_COLUMNS = 32

# Lengths of sums

# Rows summed one after another. Equal terms bias the rounding, by up to a quarter of this in eps.
SERIAL_ROWS = 256
# The same for a library's matrix product, which splits its own sums.
PRODUCT_ROWS = 2048
# Rows in one block of doubled sums, whose error is this many times eps².
DOUBLED_ROWS = 1024
# Rows in one block of a pass whose rounding does not matter.
SURVEY_ROWS = 4096
# For one problem of up to this many rows, a second pass costs less than the call does.
SHORT_ROWS = 4096
# Rows in a leaf of the QR tree, and the least number for each column, so that merging is cheap.
LEAF_ROWS, LEAF_ASPECT = 1024, 8
# Rows whose mean is subtracted before summing: a few, or more from SHORT_ROWS rows on.
SHIFT_SAMPLES, TALL_SHIFT_SAMPLES = 4, 256
# A product of this many numbers between 1 and 2 stays within float32's range.
MANTISSA_BLOCK = 64

# Kernels

# Sums that one fused loop carries; more than this no longer fit in the registers.
SUMS_PER_PASS = 15
# Up to this many columns, fused loops beat a library's matrix product.
FUSED_COLUMNS = 8
# Under this many rows in all, a library's product is as fast, and compiles much sooner.
MIN_FUSED_ROWS = 4096
# A sum of up to this many products is faster written out than as a reduction.
UNROLLED_TERMS = 16
# Under this many matrices, LAPACK's cost per call is less than that of single columns.
UNROLLED_BATCH = 256
# For so many matrices of so few columns, loops across the batch beat a call to LAPACK for each.
ACROSS_BATCH, ACROSS_COLUMNS = 64, 24
# The pairwise products of a shared X are tabulated if they hold at most this many numbers a row.
MAX_TABLE_WIDTH = 4096
# From this many columns on, the arithmetic that symmetry saves XLA outweighs the copy it needs.
SYMMETRIC_COLUMNS = 192
# Up to this many columns, BLAS is faster on short blocks, for which it starts no threads.
SHORT_BLOCK_COLUMNS = 32
# NumPy inverts a larger triangle by halves, since it would take it for a full matrix.
INVERTED_COLUMNS = 32
# Up to this many entries, a NumPy call costs the same whatever it does.
SMALL_ARRAY = 256
# NumPy stores an array by columns if it has so few of them and so many entries.
BY_COLUMNS, BY_COLUMNS_ENTRIES = 12, 4096
# Up to this many columns, ridge keeps the p × p form however few the rows.
NARROW_RIDGE_COLUMNS = 32

# Groups, windows and streams

# Padding groups by this many rows in all costs less than one more tile.
FREE_PADDING = 2**14
# Steps in a lane of the window scan: longer ones hand less on, but fewer fit the cache.
LANE = 32
# Fewer lanes than this do not fill the vector registers.
MIN_LANES = 8
# The sums of one scan, of which it keeps three, fit the second-level cache.
SCAN_BYTES = MIB // 2
# Scans in one tile from the host, which share the cost of a call. NumPy runs them as one.
SCANS_PER_TILE = 8
# If so many of the longest block fit in a scan, padding to keep blocks whole wastes little.
BLOCKS_IN_SCAN = 4
# The sums of windows count for this share of their size in the choice to compile.
WINDOW_WEIGHT = 1 / 2
# Up to this many rows, a hard window is cheaper to fit on its own than to build from the tree.
SHORT_WINDOW = 256
# Longer ones are fitted on their own too, and so refined, while all together have this many rows.
GATHERED_ROWS = 2**22
# Rows in a leaf of the tree of windows: about as many as repay a call to LAPACK.
TREE_LEAF = 16
# Triangles of that tree that are factored at once, in a traced loop and on the host.
TRACED_TREE_TILE, HOST_TREE_TILE = 64, 1024
# A stream's chunk is summarised in slices of this size, so that QR rereads only what is cached.
STREAM_BYTES = 32 * MIB

# Frames and labels

# Rows of a frame that are interleaved at once, so that they stay in the cache.
FRAME_ROWS = 4096
# Integers that span at most this many values for each row are numbered by a table, not a sort.
DENSE_SPAN = 4
