// The loop over time. A job takes one group of rows of one model through the whole program.
#pragma once

#include "threads.h"
#include "tile.h"

class Job {
 public:
  // `parts` are this job's. Those of the model's other groups follow them.
  Job(const Program& program, const Plan& plan, const Stage* stages, const Part* parts, Team team)
      : program_(program), plan_(plan), stages_(stages), parts_(parts), team_(team) {}

  // `find_arrays(part)` fills in the addresses of the model's arrays. `lengths` may be null.
  template <class FindArrays>
  void run(Int group, const int32_t* lengths, FindArrays find_arrays) {
    prepare(find_arrays);
    run_rows(group, lengths);
  }

  // The first half of `run`, which need not be repeated while the arrays stay where they are and the weights the same.
  template <class FindArrays>
  void prepare(FindArrays find_arrays) {
    on_every_part([&](const Part& part) {
      find_arrays(part);
      part.locate_slots(program_, plan_);
      prepare_weights_and_sums(part);
    });
  }

  void run_rows(Int group, const int32_t* lengths) {
    const Int end = program_.batch * (group + 1) / plan_.groups;
    for (Int row = program_.batch * group / plan_.groups; row < end; row += plan_.tile) {
      run_tile(Tile(program_, plan_, stages_, parts_, lengths, row, min(plan_.tile, end - row)));
    }
    if (plan_.groups == 1) on_every_part([&](const Part& part) { write_sums(part.index, 0); });
  }

  // Adds up the groups' sums for one part's columns, and writes the slice of the results that falls to `group`.
  // It is called on a model's first job, once all its jobs have ended.
  void write_sums(Int part, Int group) const {
    for (Int i = 0; group == 0 && i < program_.buffers; ++i) {
      const Buffer& buffer = program_.buffer[i];
      if (buffer.kind != Buffer::kSum) continue;
      write_sum_of_rows(parts_[part].array[buffer.final], buffer, part,
                        [&](const Part& own) { return own.share[i].row(1); });
    }
    for (Int i = program_.first_after_loop; i < program_.phases; ++i) {
      if (program_.phase[i].kind == Phase::kOuterProduct) write_outer_product(i, part, group);
    }
  }

 private:
  static constexpr Int kMostWaiting = 32;

  const Program& program_;
  const Plan& plan_;
  const Stage* stages_;
  const Part* parts_;
  Team team_;
  Task waiting_[kMostWaiting];  // the tasks that a part can do without the others
  Int waiting_count_ = 0;

  template <class Body>
  void on_every_part(Body body) {
    team_.together([&](Int index) { body(parts_[index]); });
  }

  void run_tile(const Tile& tile) {
    on_every_part([&](const Part& part) { tile.load_states(part); });
    for (Int start = 0; start < tile.span; start += plan_.chunk) {
      const Int steps = min(plan_.chunk, tile.span - start);
      for (Int phase = 0; phase < program_.first_in_loop; ++phase) submit(tile, {phase, start, start, steps});
      for (Int step = start; step < start + steps; ++step) {
        for (Int phase = program_.first_in_loop; phase < program_.first_after_loop; ++phase) {
          submit(tile, {phase, start, step, 1});
        }
      }
      for (Int phase = program_.first_after_loop; phase < program_.phases; ++phase) {
        submit(tile, {phase, start, start, steps});
      }
      on_every_part([&](const Part& part) {
        run_waiting(tile, part);
        add_chunk_to_totals(part);
      });
      waiting_count_ = 0;
    }
    on_every_part([&](const Part& part) {
      tile.unload_states(part);
      tile.clear_unreached(part);
    });
  }

  // Has every part do a task. A stage reads only its own part's units, but a matmul reads what all the parts' stages
  // have written. So tasks are saved up, and the parts meet only where a matmul follows a stage.
  ALWAYS_INLINE void submit(const Tile& tile, const Task& task) {
    if (plan_.parts == 1) return tile.run(parts_[0], task);
    save_up(tile, task);
  }

  void save_up(const Tile& tile, const Task& task) {
    const bool must_meet = waiting_count_ > 0 && is_stage(waiting_[waiting_count_ - 1]) && !is_stage(task);
    if (must_meet || waiting_count_ == kMostWaiting) {
      on_every_part([&](const Part& part) { run_waiting(tile, part); });
      waiting_count_ = 0;
    }
    waiting_[waiting_count_++] = task;
  }

  bool is_stage(const Task& task) const { return program_.phase[task.phase].kind == Phase::kStage; }

  void run_waiting(const Tile& tile, const Part& part) const {
    for (Int i = 0; i < waiting_count_; ++i) tile.run(part, waiting_[i]);
  }

  void prepare_weights_and_sums(const Part& part) const {
    for (Int i = 0; i < program_.phases; ++i) {
      const Phase& phase = program_.phase[i];
      if (phase.kind == Phase::kMatmul && Part::packs(program_, plan_, phase)) pack(part, i);
      if (phase.kind == Phase::kOuterProduct) {
        fill_with_zeros(part.matrix[i], program_.buffer[phase.left].width * part.share[phase.right].stride);
      }
    }
    for (Int i = 0; i < program_.buffers; ++i) {
      if (program_.buffer[i].kind == Buffer::kSum) fill_with_zeros(part.share[i].data, 2 * part.share[i].stride);
    }
  }

  // Calls body(position in the whole row, position when the parts' shares are put end to end, count).
  template <class Body>
  void for_each_run_of_all_parts(Int buffer, Body body) const {
    for (Int owner = 0, first = 0; owner < plan_.parts; ++owner) {
      Int columns = 0;
      for_each_run(program_, plan_, program_.buffer[buffer], owner, [&](Int offset, Int column, Int count) {
        body(offset, first + column, count);
        columns += count;
      });
      first += columns;
    }
  }

  // Copies a part's columns of a matrix into panels, with the rows in the order in which the parts hold the operand.
  void pack(const Part& part, Int phase_index) const {
    const Phase& phase = program_.phase[phase_index];
    const Buffer& product = program_.buffer[phase.right];
    const Packed packed{part.matrix[phase_index], program_.buffer[phase.left].width};
    const float* matrix = part.array[phase.array];
    const Int stride = program_.array[phase.array].width;
    for_each_run_of_all_parts(phase.left, [&](Int row, Int k, Int rows) {
      for_each_run(program_, plan_, product, part.index, [&](Int offset, Int column, Int columns) {
        if (phase.transposed) {
          packed.put_transposed(k, column, matrix + offset * stride + row, stride, rows, columns);
        } else {
          packed.put(k, column, matrix + row * stride + offset, stride, rows, columns);
        }
      });
    });
  }

  // Summing chunk by chunk keeps the rounding error of a long sum small.
  void add_chunk_to_totals(const Part& part) const {
    for (Int i = 0; i < program_.buffers; ++i) {
      if (program_.buffer[i].kind != Buffer::kSum) continue;
      const Share& sum = part.share[i];
      add_to(sum.row(1), sum.row(0), sum.columns);
      fill_with_zeros(sum.row(0), sum.columns);
    }
  }

  // Writes one part's units of a row of a result, as the sum of `row_of(part)` over that part of every group.
  template <class RowOf>
  ALWAYS_INLINE void write_sum_of_rows(float* result, const Buffer& buffer, Int part, RowOf row_of) const {
    if (!result) return;
    for_each_run(program_, plan_, buffer, part, [&](Int offset, Int column, Int count) {
      copy(result + offset, row_of(parts_[part]) + column, count);
      for (Int group = 1; group < plan_.groups; ++group) {
        add_to(result + offset, row_of(parts_[group * plan_.parts + part]) + column, count);
      }
    });
  }

  void write_outer_product(Int phase_index, Int part, Int group) const {
    const Phase& phase = program_.phase[phase_index];
    const Buffer& right = program_.buffer[phase.right];
    float* gradient = parts_[part].array[phase.array];
    const Int stride = parts_[part].share[phase.right].stride;
    for_each_run_of_all_parts(phase.left, [&](Int row, Int k, Int rows) {
      const Int end = ceil_div(rows * (group + 1), plan_.groups);
      for (Int i = ceil_div(rows * group, plan_.groups); i < end; ++i) {
        write_sum_of_rows(gradient + (row + i) * right.width, right, part,
                          [&](const Part& own) { return own.matrix[phase_index] + (k + i) * stride; });
      }
    });
  }
};
