// Reads any grouping as a list of spans, cut to the rows and groups that exist.
#pragma once

#include "common.cuh"
#include "params/groups.h"

// Labels of runs that belong to no group.
constexpr int ZEROED_ROWS = -1;
constexpr int UNTOUCHED_ROWS = -2;

struct Span {
  int group;  // or ZEROED_ROWS
  int first_row;
  int rows;  // may be 0
};

DEVICE int span_count(const GroupTable& table) {
  return table.kind == GROUPS_RUNS ? table.first[0] : table.groups;
}

DEVICE Span span_at(const GroupTable& table, int index, int count) {
  const auto cut = [&](i64 row) { return int(clamp<i64>(row, 0, table.rows)); };
  int group = index, start = 0, end;
  if (table.kind == GROUPS_RUNS) {
    const i32* run = table.first + 1 + 2 * i64(index);
    start = run[0];
    group = run[1];
    end = group == UNTOUCHED_ROWS ? start : index + 1 < count ? run[2] : table.rows;
  } else if (table.kind == GROUPS_SPANS) {
    const i64 given = table.first[index];
    start = cut(given);
    end = cut(given + table.second[index]);
  } else {
    end = cut(table.first[index]);
    if (table.kind == GROUPS_PREFIX_SUMS && index > 0)
      start = ceil_div(cut(table.first[index - 1]), table.alignment) * table.alignment;
  }
  return {group, start, larger(end - start, 0)};
}
