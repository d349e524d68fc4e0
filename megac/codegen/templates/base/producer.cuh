// The producer copies weights, keys and values into the ring, in the order in which the consumers multiply them.
// It waits only for routes and for the end of the last step, so it runs ahead across phases, layers and tokens.

// How a product is cut up. A task takes its rows in rounds, a round takes the columns in chunks, and
// a chunk takes the round's rows in tiles. A tile is two units: of one matrix, or one of each.
template <class Op> struct Tiling {
  static constexpr int STRIP = STRIP_BYTES / sizeof(typename Op::Weight::Bits);  // columns
  static constexpr bool CODED = STRIP == STRIP_BYTES;
  static constexpr int DEPTH = Op::Weight::DEPTH, UNIT = DEPTH * UNIT_ROWS;  // rows
  typedef Source<STRIP_BYTES / STRIP, Op::Weight::LOSSLESS ? 0 : Op::COLUMNS % STRIP ? 2 : 3> Matrix;
  static constexpr int SLOT_COLUMNS = WARPS * STRIP;
  static constexpr int TILE_ROWS = 2 * UNIT / Op::MATRICES;
  static constexpr int ROUND_ROWS = ROUND_DOTS / Op::MATRICES;
  static constexpr int CHUNKS = divide_up(Op::COLUMNS, Op::CHUNK), COLUMN_STRIPS = divide_up(Op::COLUMNS, STRIP);
  static constexpr bool OWN_EXPERTS = Op::CHOSEN > 0 && !SHARING;

  // Of the slot that starts at this column.
  static DEVICE int strips(u32 column) { return COLUMN_STRIPS % WARPS ? lesser(WARPS, COLUMN_STRIPS - column / STRIP) : WARPS; }
  // Of a round, if the task has this many rows from there on.
  static DEVICE int tiles(int rows) { return divide_up(lesser(rows, ROUND_ROWS), TILE_ROWS); }

  // The step's rows share a tile, unless each has experts of its own. Dead rows come last.
  static DEVICE bool has_tiles(const Role& role, int batch_row) {
    return batch_row == 0 || (OWN_EXPERTS && batch_row < BATCH && role.row(batch_row).count);
  }
};

// A task takes the same share of all the listed experts' rows as it has of one batch row's.
template <class Op> DEVICE int listed_row(int row, int listed) { return row / Tiling<Op>::UNIT * listed / Op::CHOSEN * Tiling<Op>::UNIT; }

// A quantised product's scales. One copy brings a unit's for RUN strips: with experts a box's, else a slot's.
template <class Op> struct Scaling {
  static constexpr int GROUP = Op::Weight::GROUP, GROUPS = GROUP ? STRIP_BYTES / greater(GROUP, 1) : 1;  // of a strip
  static constexpr int ROW_WORDS = GROUPS / Op::Weight::WORD_GROUPS, STRIP_WORDS = ROW_WORDS * Tiling<Op>::UNIT;
  static constexpr int RUN = Op::CHOSEN ? Op::BOX : WARPS;

  static DEVICE int words(int strips) { return GROUP ? strips * STRIP_WORDS : STRIP_WORDS; }
  static DEVICE int place(int strip) { return (GROUP ? strip : strip - strip % RUN) * STRIP_WORDS; }
};

// A word of a route, clamped, since after a wait that gave up it may be anything.
template <class Op> DEVICE int expert_in(float word) { return (int)fminf(fmaxf(word, 0), Op::EXPERTS - 1); }

struct Producer : Role {
  const u64 policy = evict_first_policy();
  int in_flight = 0, ahead = 0;  // the task's limits
  bool ended = false;
  int steps_seen = 0;  // to have ended
  u64 wanted_end = 0;  // of the bytes that are still to be prefetched
  int wanted = 0;
  int route = 0, route_tag = 0;  // that `routes` hold: its buffer, and the count of writes to that

  DEVICE Producer(Shared& shared, const Launch& launch) : Role(shared, launch) {}

  DEVICE Task begin(int phase, int phase_turn) {
    const Task task = Role::begin(phase, phase_turn);
    in_flight = task.in_flight, ahead = task.ahead;
    if constexpr (TIMELINE) record(ISSUING, nanoseconds());
    return task;
  }
  DEVICE void end() {
    if constexpr (TIMELINE) record(ISSUED, nanoseconds()), record(BLOCKED, idle), idle = 0;
  }

  template <class Poll> DEVICE void until(Awaited awaited, Poll poll) {
    bounded(THE_PRODUCER, awaited, 0, [](bool vote) { return all_copiers(vote); }, poll);
  }

  DEVICE bool finished() const { return all_copiers(load_flag(&shared.steps_done) == FINISHED); }

  // When the consumers end a step, they have acquired every SM's appends and laid out the next step's rows.
  // Their waits are bounded, so this one is too.
  DEVICE void await_last_step() {
    if (steps_seen == step) return;
    timed([&] { while (!all_copiers(load_flag(&shared.steps_done) >= (u32)step)) {} });
    if constexpr (BULK_COPIES) fence_copies();
    steps_seen = step;
  }

  // These two enclose the producer's reads of a step's rows. A lone row is always at the next position.
  DEVICE void await_rows() {
    if constexpr (BATCH > 1) await_last_step();
  }
  DEVICE void release_rows(u32 steps) {
    if constexpr (BATCH > 1 && !BULK_COPIES) sync_warp();
    if constexpr (BATCH > 1) store_flag(&shared.steps_issued, steps);
  }

  // Of the slot that was filled this many before the next.
  DEVICE bool has_landed(int slots) {
    const Cursor earlier = cursor.behind(slots);
    return barrier_passed(&shared.full[earlier.slot], earlier.lap);
  }

  // Waits until a slot is free, and fewer than the task's limit are in flight. That is lower while the consumers have no use for
  // this task's slots yet. False if they finish meanwhile. Their waits are all bounded, so this one is too.
  //
  // On small models the producer's instructions bound the step, so it keeps no other account of what is in flight.
  DEVICE bool claim_slot() {
    const auto is_free = [&] { return barrier_passed(&shared.empty[cursor.slot], cursor.lap ^ 1); };
    if constexpr (TIMELINE) timed([&] { while (!all_copiers(is_free()) && !finished()) pause(); });  // only this is time with a full ring
    for (;; pause()) {
      const int most = AHEAD && shared.urgent_turn != turn ? ahead : in_flight;
      const bool free = is_free();
      if (all_copiers(free & has_landed(most))) return true;
      if ((ended = finished())) return false;
    }
  }

  DEVICE void leave_slot() { end_copies(&shared.full[cursor.slot]), cursor.advance(); }

  // A copy must not outlive its block.
  DEVICE void drain() {
#pragma unroll 1
    for (int slots = 1; slots <= SLOTS; slots++) until(COPY, [&] { return has_landed(slots); });
  }

  // Memory would stand idle until the route comes, so it brings later weights into the L2 cache. The polls set the pace.
  // That must leave it half idle, or the hand-overs that make the route lose as much as this gains.
  DEVICE void begin_prefetch() {
    if constexpr (PREFETCH_BYTES > 0) {
      const u64* own = launch.addresses + PREFETCHES + 2 * (turn * SMS + block_index());
      wanted_end = own[0], wanted = own[1];
      until(COPY, [&] { return has_landed(1); });
    }
  }
  DEVICE void prefetch() {
    if constexpr (PREFETCH_BYTES > 0)
      if (wanted >= PREFETCH_BYTES) wanted -= PREFETCH_BYTES, wanted_end -= PREFETCH_BYTES, prefetch_bytes((const void*)wanted_end, PREFETCH_BYTES);
  }

  // Once the consumers have finished, a route that the producer waits for never comes.
  template <class Done> DEVICE void until_routed(Done done) {
    until(ROUTE, [&] { return ended || all_copiers(done()) || (ended = finished()); });
  }
  template <bool ACQUIRE, class... Counts> DEVICE void wait(Counts... counts) {
    (until_routed([&] { return prefetch(), counts.template load<ACQUIRE>(launch) >= counts.value; }), ...);
  }

  template <class Op> DEVICE void read_routes() {
    if (route == Op::route(At{0, 0}) && route_tag == Op::route_tag(*this)) return;
    route = Op::route(At{0, 0}), route_tag = Op::route_tag(*this);
    await_rows(), begin_prefetch(), Op::lead(*this);
#pragma unroll 1
    for (int batch_row = 0; batch_row < BATCH; batch_row++) {
      Words<Op::CHOSEN, false> numbers;
      until_routed([&] {
        numbers.load(launch.arena + Op::route(At{batch_row, Op::CHOSEN}), 0, [](u32 k) { return k; });
        return !Op::ROUTE_TAGGED || numbers.tagged(Op::route_tag(*this));
      });
#pragma unroll
      for (int k = 0; k < Op::CHOSEN; k++) shared.routes[batch_row * CHOSEN + k] = expert_in<Op>(numbers[k]);
    }
  }

  // The consumers' waits are all bounded, so this one is too.
  template <class Op> DEVICE int await_list() {
    while (!ended && !all_copiers(has_list<Op>())) pause(), ended = finished();
    return ended ? 0 : listed_experts();
  }

  // From a row and a column of the experts from routes[chosen] on, one after another, to those of the matrix that holds all of them.
  template <class Op> DEVICE void find_expert(int chosen, int& y, int& x) const {
    if constexpr (Op::CHOSEN > 0) {
      const u32 across = Op::CHOSEN_COLUMNS < Op::COLUMNS ? (u32)x / Op::CHOSEN_COLUMNS : 0;
      const u32 down = Op::CHOSEN_COLUMNS < Op::COLUMNS || Op::SHARED_COLUMNS ? 0 : (u32)y / Op::CHOSEN_ROWS;
      y += shared.routes[chosen + down + across] * Op::EXPERT_ROWS - down * Op::CHOSEN_ROWS, x -= across * Op::CHOSEN_COLUMNS;
    }
  }

  // A unit's lossless records lie one after another. So one copy takes a slot's, unless an expert ends among them.
  template <class Op> DEVICE void copy_records(int unit, int first_row, int chosen, int row, int column) {
    const u8* records = (const u8*)shared.addresses[unit ? Op::last_extra(*this) : Op::first_extra(*this)];
    u8* to = shared.ring[cursor.slot] + unit * UNIT_BYTES;
    int left = unit_bytes<Op>(column);
    do {
      int y = row, x = column;
      find_expert<Op>(chosen, y, x);
      const u32 first = (u32)x / RECORD_COLUMNS, bytes = Op::CHOSEN ? lesser(left, (Op::ROW_RECORDS - first) * RECORD_BYTES) : left;
      const u64 record = (u64)((u32)(first_row + y) / UNIT_ROWS) * Op::ROW_RECORDS + first;
      copy_run(to, records + record * RECORD_BYTES, bytes, &shared.full[cursor.slot], policy);
      to += bytes, left -= bytes, column += bytes / RECORD_BYTES * RECORD_COLUMNS;
    } while (left);
  }

  // A matrix of whole strips has a 3D map, which copies BOX strips at once. Any other has a 2D map.
  template <class Op> DEVICE void copy_unit(int unit, const typename Tiling<Op>::Matrix& matrix, int strip, u32 y, u32 x, int column) {
    typedef Tiling<Op> Cut;
    constexpr int STRIP = Cut::STRIP;
    u64* full = &shared.full[cursor.slot];
    u8* to = shared.ring[cursor.slot] + unit * UNIT_BYTES + strip * UNIT_ROWS * STRIP_BYTES;
    if constexpr (Cut::CODED) copy_scales<Op>(unit, strip, y, x, column);
    y /= Cut::DEPTH;
    if (unit ? Op::LAST_PACKED : Op::FIRST_PACKED)
      matrix.template copy<UNIT_ROWS, Op::BOX, UNIT_ROWS * STRIP_BYTES>(to, 0, 0, y / UNIT_ROWS * (Op::COLUMNS / STRIP) + x / STRIP, full, policy);
    else if constexpr (Op::COLUMNS % STRIP == 0) matrix.template copy<UNIT_ROWS, Op::BOX, STRIP_BYTES>(to, 0, y, x / STRIP, full, policy);
    else matrix.template copy<UNIT_ROWS>(to, x, y, 0, full, policy);
  }

  // One or two units, from `column` on.
  template <class Op, class Matrix> DEVICE void copy_slot(const Matrix& first, const Matrix& second, int units, int chosen, int row, int second_row, int column) {
    begin_copies(&shared.full[cursor.slot], units * unit_bytes<Op>(column));
    if constexpr (Op::Weight::LOSSLESS) {
      copy_records<Op>(0, Op::first_row(*this), chosen, row, column);
      if (units == 2) copy_records<Op>(1, Op::last_row(*this), chosen, second_row, column);
    } else {
      int strip = 0;
#pragma unroll 1
      do {
        int y = row, x = column + strip * Tiling<Op>::STRIP, second_y = units == 2 ? second_row : row, second_x = x;
        find_expert<Op>(chosen, y, x), find_expert<Op>(chosen, second_y, second_x);
        copy_unit<Op>(0, first, strip, Op::first_row(*this) + y, x, column);
        if (units == 2) copy_unit<Op>(1, second, strip, Op::last_row(*this) + second_y, x, column);
      } while ((strip += Op::BOX) < strips<Op>(column));
    }
  }

  template <class Op> DEVICE void copy_scales(int unit, int strip, u32 row, u32 x, int column) {
    typedef Scaling<Op> S;
    if (strip % S::RUN) return;
    const u32* from = (const u32*)shared.addresses[unit ? Op::last_scales(*this) : Op::first_scales(*this)];
    from += (u64)(row / Tiling<Op>::UNIT) * S::words(Op::SCALED_STRIPS) + (S::GROUP ? x / STRIP_BYTES * S::STRIP_WORDS : 0);
    const int count = lesser(S::RUN, Tiling<Op>::strips(column) - strip);
    copy_run((u8*)(shared.scales(cursor.slot, unit) + S::place(strip)), (const u8*)from, 4 * S::words(count), &shared.full[cursor.slot], policy);
  }

  template <class Op> static DEVICE int unit_bytes(int column) {
    if constexpr (Op::Weight::LOSSLESS) return divide_up(lesser(Tiling<Op>::SLOT_COLUMNS, Op::COLUMNS - column), RECORD_COLUMNS) * RECORD_BYTES;
    int bytes = strips<Op>(column) * UNIT_ROWS * STRIP_BYTES;
    if constexpr (Tiling<Op>::CODED) {
      typedef Scaling<Op> S;
      const int count = Tiling<Op>::strips(column);
      bytes += 4 * S::STRIP_WORDS * (S::GROUP ? count : divide_up(count, S::RUN));
    }
    return bytes;
  }

  // A box counts in full even where it reaches past the matrix.
  template <class Op> static DEVICE int strips(int column) {
    return Op::BOX == lesser(WARPS, Tiling<Op>::COLUMN_STRIPS) ? Op::BOX : Tiling<Op>::strips(column);
  }
};

template <class Op> DEVICE void product(Producer& p, int start, int stop) {
  typedef Tiling<Op> Cut;
  const typename Cut::Matrix first(p.launch.maps + Op::first_map(p)), second(p.launch.maps + Op::last_map(p));
  int listed = 0;
  if constexpr (Cut::OWN_EXPERTS) p.read_routes<Op>();
  else if constexpr (Op::CHOSEN > 0) listed = p.await_list<Op>();
  if constexpr (Op::SHARED_ROWS) start = listed_row<Op>(start, listed), stop = listed_row<Op>(stop, listed);
  constexpr bool IN_ROW_ORDER = Cut::CHUNKS == 1 && !Op::SHARED_COLUMNS && (BATCH == 1 || !Cut::OWN_EXPERTS);  // so that rounds make no difference
#pragma unroll 1
  for (int round = start, end; round < stop; round = end) {
    end = IN_ROW_ORDER ? stop : lesser(stop, round + Cut::ROUND_ROWS);
#pragma unroll 1
    for (int chunk = 0; chunk < Op::COLUMNS; chunk += Op::CHUNK) {
#pragma unroll 1
      for (int k = 0; Op::SHARED_COLUMNS ? k < listed : Cut::has_tiles(p, k); k++) {
        const int chosen = Op::SHARED_COLUMNS ? k : k * CHOSEN;
#pragma unroll 1
        for (int row = round; row < end; row += Cut::TILE_ROWS) {
          const int second_row = Op::MATRICES == 2 ? row : row + Cut::UNIT, units = second_row < end ? 2 : 1;
#pragma unroll 1
          for (int column = chunk; column < lesser(Op::COLUMNS, chunk + Op::CHUNK); column += Cut::SLOT_COLUMNS) {
            if (!p.claim_slot()) return;
            p.copy_slot<Op>(first, second, units, chosen, row, second_row, column);
            p.leave_slot();
          }
        }
      }
    }
  }
}

// A product with blocks takes them one by one. This is where the piece of a task that starts at `row` ends.
template <class Op> DEVICE int block_end(int row, int stop) { return lesser(stop, (row / Op::BLOCK_ROWS + 1) * Op::BLOCK_ROWS); }

template <class Op> DEVICE void blocks(Producer& p, int start, int stop) {
#pragma unroll 1
  for (int row = start; row < stop; row = block_end<Op>(row, stop)) product<Op>(p, row, block_end<Op>(row, stop));
}

template <class Op> DEVICE void convolution(Producer&, int, int) {}
template <class Op> DEVICE void recurrence(Producer&, int, int) {}
template <class Op> DEVICE void map(Producer&, int, int) {}
template <class Op> DEVICE void route(Producer&, int, int) {}
template <class Op> DEVICE void sample(Producer&, int, int) {}
template <class Op> DEVICE void choose(Producer&, int, int) {}
template <class Op> DEVICE void note_picks(Producer&, int, int) {}
