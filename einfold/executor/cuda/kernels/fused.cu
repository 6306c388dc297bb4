// A chain of steps, each of which multiplies the last one's result by a small matrix. A block takes
// a tile through them all in shared memory, so only the first input and the last result are in
// global memory. planner/cuda/fused.py and fused_steps.py describe the constants and the offsets.

#include "products.cuh"

// The tensors are the input, each step's matrix and the result.
struct Arguments { Address tensors[STEP_COUNT + 2]; Factors<Value> factors; };

// A line for each term.
template <int PITCH>
struct Tile {
    static constexpr bool ALONG_FIRST = true;
    static DEVICE int at(int first, int term) { return term * PITCH + first; }
};

// Shares `COUNT` elements out among the block's threads, `WIDTH` at a time.
template <int COUNT, int WIDTH, class Visit>
DEVICE void for_each_vector(Visit visit) {
#pragma unroll
    for (int done = 0; done < COUNT; done += THREADS * WIDTH) {
        const int index = done + threadIdx.x * WIDTH;
        if (done + THREADS * WIDTH <= COUNT || index < COUNT) visit(index);
    }
}

// The lines that round a tile's terms up to a multiple of four must add nothing.
template <class Step>
DEVICE void clear_spare_terms(Value* tile) {
    Value* const spare = tile + Step::TERMS * Step::PITCH;
    for_each_vector<(Step::TILE_TERMS - Step::TERMS) * Step::PITCH, 1>([&](int n) { spare[n] = zero(); });
}

template <class Step>
DEVICE void fetch_matrix(Value* matrices, Address address) {
    const auto* const right = resolve<const typename Step::Right>(address);
#pragma unroll 4
    for (int n = threadIdx.x; n < Step::TILE_TERMS * Step::TILE_COLUMNS; n += THREADS) {
        const int column = n % Step::TILE_COLUMNS, term = n / Step::TILE_COLUMNS;
        const bool valid = column < Step::COLUMNS && term < Step::TERMS;
        const Offset offset = valid ? Step::columns_at(column).right + Step::terms_at(term).right : 0;
        fetch<1>(matrices + Step::MATRIX + Tile<Step::MATRIX_PITCH>::at(column, term), right + offset, valid);
    }
}

// Multiplies the tile in `source`, and leaves the sums in `target` as the next step reads them. The
// two may be the same. It calls `on_read` once `source` is free.
template <class Step, class OnRead>
DEVICE void apply(const Value* source, const Value* matrices, Value* target, OnRead on_read) {
    constexpr int WARP_ROWS = Step::TILE_ROWS / Step::ROW_WARPS;
    constexpr int WARP_COLUMNS = Step::TILE_COLUMNS / (THREADS / 32 / Step::ROW_WARPS);
    using LeftTile = Tile<Step::PITCH>;
    using RightTile = Tile<Step::MATRIX_PITCH>;
    using Product = WarpProduct<Step::UNIT, LeftTile, RightTile, WARP_ROWS, WARP_COLUMNS>;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int warp_row = warp % Step::ROW_WARPS * WARP_ROWS, warp_column = warp / Step::ROW_WARPS * WARP_COLUMNS;
    Product product;
#pragma unroll Step::UNROLL
    for (int term = 0; term < Step::TILE_TERMS; term += Product::TERMS) {
        product.add(source + LeftTile::at(warp_row, term), matrices + Step::MATRIX + RightTile::at(warp_column, term), lane);
    }
    __syncthreads();
    on_read();

    constexpr int WIDTH = Product::ADJACENT_ROWS < Step::WIDTH ? Product::ADJACENT_ROWS : Step::WIDTH;
#pragma unroll
    for (int i = 0; i < Product::HELD_ROWS; i += WIDTH) {
        const int row = warp_row + Product::row(i, lane);
        if (Step::ROWS < Step::TILE_ROWS && row >= Step::ROWS) continue;
#pragma unroll
        for (int j = 0; j < Product::HELD_COLUMNS; ++j) {
            const int column = warp_column + Product::column(j, lane);
            if (Step::COLUMNS < Step::TILE_COLUMNS && column >= Step::COLUMNS) continue;
            Vector<Value, WIDTH> vector;
#pragma unroll
            for (int n = 0; n < WIDTH; ++n) vector.at[n] = total(product.sums[i + n][j]);
            *(decltype(vector)*)(target + Step::rows_at(row).result + Step::columns_at(column).result) = vector;
        }
    }
}

template <class First, class... Later, class OnRead>
DEVICE void apply_all(Value* incoming, const Value* matrices, Value* working, OnRead on_read) {
    apply<First>(incoming, matrices, working, on_read);
    ((clear_spare_terms<Later>(working), __syncthreads(), apply<Later>(working, matrices, working, [] {})), ...);
    __syncthreads();
}

template <class First, class... Later>
DEVICE void set_up(Value* incoming, Value* matrices, const Address* addresses) {
    clear_spare_terms<First>(incoming);
    fetch_matrix<First>(matrices, *addresses);
    (fetch_matrix<Later>(matrices, *++addresses), ...);
}

template <class... Steps>
DEVICE void run_chain(const Arguments& arguments) {
    constexpr bool IS_COPY = sizeof...(Steps) == 0;
    DYNAMIC_SHARED(shared);
    Value* const incoming = (Value*)shared;
    Value* const working = IS_COPY ? incoming : incoming + INCOMING_SIZE;
    Value* const matrices = working + WORKING_SIZE;
    const Left* const left = resolve<const Left>(arguments.tensors[0]);
    Result* const result = resolve<Result>(arguments.tensors[STEP_COUNT + 1]);
    const auto fetch_tile = [&](Count tile) {
        if (tile >= TILES) return;
        const Left* const start = left + tiles_at(tile).left;
        for_each_vector<LOADS, LEFT_WIDTH>([&](int index) {
            const auto at = loads_at(index);
            fetch<LEFT_WIDTH>(incoming + at.result, start + at.left, true);
        });
        end_group_of_copies();
    };
    await_predecessors();
    if constexpr (!IS_COPY) set_up<Steps...>(incoming, matrices, arguments.tensors + 1);
    fetch_tile(blockIdx.x);

    // A block takes many tiles, to load its matrices once. The next tile comes during the later steps.
#pragma unroll 1
    for (Count tile = blockIdx.x; tile < TILES; tile += BLOCKS) {
        await_groups_of_copies<0>();
        __syncthreads();
        if constexpr (!IS_COPY) apply_all<Steps...>(incoming, matrices, working, [&] { fetch_tile(tile + BLOCKS); });
        Result* const start = result + tiles_at(tile).result;
        for_each_vector<STORES, RESULT_WIDTH>([&](int index) {
            const auto at = stores_at(index);
            const auto sums = *(const Vector<Value, RESULT_WIDTH>*)(working + at.left);
            store<RESULT_WIDTH>(start + at.result, sums.at, IS_SCALED, arguments.factors);
        });
        if constexpr (IS_COPY) __syncthreads(), fetch_tile(tile + BLOCKS);
    }
}

KERNEL(THREADS, RESIDENT_BLOCKS) contract(const IN_PLACE Arguments arguments) { run_chain<STEPS>(arguments); }
