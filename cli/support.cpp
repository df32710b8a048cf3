#include "plan/support.h"

#include "commands.h"
#include "output.h"

namespace anyfp4::cli {
namespace {

using namespace core;  // NOLINT(google-build-using-namespace)

// Neighbours that differ only in `column` become one row, which lists their values.
std::vector<Row> merged(const std::vector<Row>& rows, size_t column) {
  std::vector<Row> result;
  for (Row row : rows) {
    const std::string own = row[column];
    if (!result.empty()) row[column] = result.back()[column];
    if (!result.empty() && row == result.back()) {
      result.back()[column] += ", " + own;
    } else {
      result.emplace_back(std::move(row))[column] = own;
    }
  }
  return result;
}

std::vector<Row> table_of(const std::vector<SupportRow>& matrix) {
  // Neighbouring devices whose rows are all the same are listed together.
  std::vector<std::pair<std::string, std::vector<Row>>> devices;
  for (size_t first = 0, end = 0; first < matrix.size(); first = end) {
    std::vector<Row> rows;
    for (; end < matrix.size() && matrix[end].device == matrix[first].device; ++end) {
      Row& row =
          rows.emplace_back(Row{"", name_of(matrix[end].format), name_of(matrix[end].allowed)});
      for (const SupportCell& cell : matrix[end].cells) {
        row.push_back(fmt::format("{} ({})", cell.kernels, name_of(cell.evidence)));
      }
    }
    rows = merged(merged(rows, 1), 2);
    if (!devices.empty() && devices.back().second == rows) {
      devices.back().first += ", " + matrix[first].device;
    } else {
      devices.emplace_back(matrix[first].device, rows);
    }
  }
  std::vector<Row> table = {{"device", "format", "allows"}};
  table[0].insert(table[0].end(), kSupportedOperations.begin(), kSupportedOperations.end());
  for (auto& [names, rows] : devices) {
    rows.front().front() = names;
    table.insert(table.end(), rows.begin(), rows.end());
  }
  return table;
}

Report json_of(const std::vector<SupportRow>& matrix) {
  Report cells = Report::array();
  for (const SupportRow& row : matrix) {
    for (size_t i = 0; i < row.cells.size(); ++i) {
      cells.push_back({{"device", row.device},
                       {"format", name_of(row.format)},
                       {"allowed_precision", name_of(row.allowed)},
                       {"operation", kSupportedOperations.at(i)},
                       {"kernels", row.cells[i].kernels},
                       {"precision", name_of(row.cells[i].runs_at)},
                       {"evidence", name_of(row.cells[i].evidence)}});
    }
  }
  return {
      {"built_images", ANYFP4_BUILT_IMAGES}, {"cutlass", ANYFP4_WITH_CUTLASS}, {"cells", cells}};
}

}  // namespace

int support(const SupportOptions& options) {
  const std::vector<SupportRow> matrix = support_matrix();
  if (options.json) {
    fmt::print("{}\n", dump(json_of(matrix), 2));
    return kSuccess;
  }
  std::vector<Row> table = table_of(matrix);
  if (options.markdown) {
    table.insert(table.begin() + 1, Row(table[0].size(), "---"));
    for (const Row& row : table) fmt::print("| {} |\n", fmt::join(row, " | "));
    return kSuccess;
  }
  print_table(table, table[0].size());
  fmt::print(
      "\nhardware  ran on such a device\n"
      "twin      ran on an H100, with any instruction that an H100 lacks emulated\n"
      "compiled  the GEMM is compiled only; the steps around it ran on an H100\n\n"
      "The sm100 and sm120 kernels are used once `anyfp4 tune` has checked them on the GPU.\n");
  const std::string_view built = ANYFP4_BUILT_IMAGES;
  if (built != ANYFP4_ALL_IMAGES || !ANYFP4_WITH_CUTLASS) {
    fmt::print("That is a full build. This one has code for {}{}.\n",
               built.empty() ? "the CPU alone" : built,
               ANYFP4_WITH_CUTLASS ? "" : ", and no CUTLASS");
  }
  return kSuccess;
}

}  // namespace anyfp4::cli
