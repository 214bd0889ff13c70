// Takes a program one step at a time, outside XLA. Scratch and packed weights are set up once, and stay between steps.
#pragma once

#include "job.h"

class Stepper {
 public:
  // `arrays` has the address of each operand and result. It can be used only if `memory` has had room for it.
  Stepper(const Int* table, const Stage* stages, float* const* arrays, Carver& memory)
      : program_(table),
        plan_(packing_plan(program_)),
        part_(program_, plan_, 0, memory),
        job_(program_, plan_, stages, &part_, Team{nullptr, 1, 0}) {
    if (!memory.has_room()) return;
    job_.prepare([&](const Part& part) {
      for (Int i = 0; i < program_.arrays; ++i) {
        const Int position = program_.array[i].position;
        part.array[i] = position == kNone ? nullptr : arrays[position];
      }
    });
  }

  void take_step() {
    [[maybe_unused]] FlushDenormals flush;
    job_.run_rows(0, nullptr);
  }

 private:
  const Program program_;
  const Plan plan_;
  const Part part_;
  Job job_;

  static Plan packing_plan(const Program& program) {
    Plan plan(program, 1);
    plan.is_brief = false;  // this call is, but the weights serve many
    return plan;
  }
};

// How a step's input follows from raw values. stepper.py has the same fields.
struct Scaling {
  Int count;
  const double *raw, *lowest, *highest, *mean, *deviation;
  float* scaled;

  // Writes the z-scores, unless a value is out of its range or NaN.
  bool apply() const {
    for (Int i = 0; i < count; ++i) {
      if (!(lowest[i] <= raw[i] && raw[i] <= highest[i])) return false;
    }
    for (Int i = 0; i < count; ++i) scaled[i] = (raw[i] - mean[i]) / deviation[i];
    return true;
  }
};
