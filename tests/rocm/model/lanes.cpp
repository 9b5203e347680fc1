// The instructions that move or combine values between the lanes of a wave.
#include <bit>
#include <cmath>

#include "instructions.h"
#include "wave.h"

namespace model {
namespace {

void require_whole(const Wave& wave) {
  if (wave.live != ~0u) fault("an instruction that needs every lane ran in part of a wave");
}

struct Exchange {
  int value, from_lane, result;
};

bool exchange(Wave& wave) {
  require_whole(wave);
  for (int lane = 0; lane < LANES; ++lane) {
    Exchange& own = wave.operand<Exchange>(lane);
    own.result = wave.operand<Exchange>(own.from_lane & (LANES - 1)).value;
  }
  return true;
}

bool ballot(Wave& wave) {
  require_whole(wave);
  unsigned votes = 0;
  for (int lane = 0; lane < LANES; ++lane) votes |= wave.operand<unsigned>(lane) << lane;
  for (int lane = 0; lane < LANES; ++lane) wave.operand<unsigned>(lane) = votes;
  return true;
}

constexpr int ROWS = 16, DEPTH = 128, BLOCK = 32;

struct Matrix {
  float values[DEPTH][ROWS];
  double scales[DEPTH / BLOCK][ROWS];

  // Gathers one operand from the registers of all lanes.
  Matrix(const Wave& wave, Wmma::Operand Wmma::* which) {
    for (int lane = 0; lane < LANES; ++lane) {
      const Wmma::Operand& operand = wave.operand<Wmma>(lane).*which;
      const auto* bytes = static_cast<const uint8_t*>(operand.registers);
      const int row = lane % ROWS, half = lane / ROWS;
      for (int i = 0; i < DEPTH / 2; ++i) {
        if (operand.format == 0) values[32 * (i / 16) + 16 * half + i % 16][row] = e4m3_value(bytes[i]);
        else if (operand.format == 4)
          values[64 * (i / 32) + 32 * half + i % 32][row] = e2m1_value(bytes[i / 2] >> 4 * (i % 2));
        else fault("WMMA format %d is not modelled", operand.format);
      }
      if (half != operand.scale_half) continue;
      for (int block = 0; block < DEPTH / BLOCK; ++block) {
        const int scale = operand.scales >> 8 * block & 0xFF;
        scales[block][row] = scale == 0xFF ? NAN : std::ldexp(1.0, scale - 127);
      }
    }
  }
};

float& sum_at(const Wave& wave, int row, int column) {
  return static_cast<float*>(wave.operand<Wmma>(row / 8 * ROWS + column).sums)[row % 8];
}

bool multiply(Wave& wave) {
  require_whole(wave);
  const Matrix first(wave, &Wmma::first), second(wave, &Wmma::second);
  for (int row = 0; row < ROWS; ++row) {
    double total[ROWS] = {};
    for (int block = 0; block < DEPTH / BLOCK; ++block) {
      float sum[ROWS] = {};
      for (int k = block * BLOCK; k < (block + 1) * BLOCK; ++k)
        for (int column = 0; column < ROWS; ++column)
          sum[column] += first.values[k][row] * second.values[k][column];
      for (int column = 0; column < ROWS; ++column)
        total[column] += sum[column] * first.scales[block][row] * second.scales[block][column];
    }
    for (int column = 0; column < ROWS; ++column) sum_at(wave, row, column) += total[column];
  }
  return true;
}

// Half-waves alternate every 8 elements.
bool multiply_bf16(Wave& wave) {
  require_whole(wave);
  const auto element = [&](Wmma::Operand Wmma::* which, int row, int k) {
    const void* registers = (wave.operand<Wmma>(k / 8 % 2 * ROWS + row).*which).registers;
    return std::bit_cast<float>(uint32_t(static_cast<const uint16_t*>(registers)[k / 16 * 8 + k % 8]) << 16);
  };
  for (int row = 0; row < ROWS; ++row)
    for (int column = 0; column < ROWS; ++column) {
      double total = 0;
      for (int k = 0; k < 32; ++k)
        total += double(element(&Wmma::first, row, k)) * element(&Wmma::second, column, k);
      sum_at(wave, row, column) += total;
    }
  return true;
}

}  // namespace

void scaled_wmma(const Wmma& lane) { meet(multiply, const_cast<Wmma*>(&lane)); }
void bf16_wmma(const Wmma& lane) { meet(multiply_bf16, const_cast<Wmma*>(&lane)); }

}  // namespace model

unsigned __builtin_amdgcn_ballot_w32(bool vote) {
  unsigned votes = vote;
  model::meet(model::ballot, &votes);
  return votes;
}

int __builtin_amdgcn_readlane(int value, int lane) {
  model::Exchange own = {value, lane, 0};
  model::meet(model::exchange, &own);
  return own.result;
}

int __builtin_amdgcn_readfirstlane(int value) { return __builtin_amdgcn_readlane(value, 0); }

int __builtin_amdgcn_ds_bpermute(int lane_times_4, int value) {
  return __builtin_amdgcn_readlane(value, lane_times_4 >> 2);
}
