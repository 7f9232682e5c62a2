// A route for a list, from those of its members as lists of one. So a list whose members keep changing,
// as the parameters that have gradients may, is not planned again. See tables.py for the table.
#pragma once
#include "route.h"

namespace {

class JoinedRoute {
  struct Rows {
    std::vector<int64_t> geometries;
    std::vector<int32_t> owners;
  };
  std::shared_ptr<Route> route = std::make_shared<Route>();
  std::vector<Rows> rows;  // for each launch
  size_t count;            // of the whole call's values
  int members = 0;

  static Result renumbered(Result result, const std::vector<int>& places) {
    if (result.kind == 'v') result.value = places[result.value];
    for (auto& item : result.items) item = renumbered(item, places);
    return result;
  }

  // `shift` is in bytes, for the first tensor that the member allocates.
  void add(const Launch& own, const std::vector<int>& places, int64_t shift) {
    auto& launches = route->launches;
    size_t n = 0;
    while (n < launches.size() && launches[n].function != own.function) n++;
    if (n == launches.size()) {
      launches.push_back({own.function, 0, own.threads, own.shared, {}, {}, own.constants});
      launches[n].constants[0] = 0, rows.emplace_back();
    }
    Launch& launch = launches[n];
    for (auto cell : own.cells) {
      cell.value = places[cell.value], cell.bits += cell.value == count ? shift : 0;
      launch.cells.push_back(cell);
    }
    auto* geometries = (const int64_t*)own.fixed.data();
    size_t length = own.fixed.size() / 8 - (own.programs + 1) / 2, width = length / own.constants[0];
    for (size_t cell = 0; cell < length; cell++)
      rows[n].geometries.push_back(geometries[cell] + (cell % width ? 0 : launch.programs));
    for (auto* owner = (const int32_t*)(geometries + length);
         owner < (const int32_t*)(geometries + length) + own.programs; owner++)
      rows[n].owners.push_back(*owner + launch.constants[0]);
    launch.programs += own.programs, launch.constants[0] += own.constants[0];
  }

  void add_extras(const Route& member, std::vector<int>& places) {
    for (auto extra : member.extras) {
      if (extra.kind == 'n') extra.value = places[extra.value];
      places.push_back(count + route->extras.size());
      route->extras.push_back(std::move(extra));
    }
  }

 public:
  explicit JoinedRoute(size_t count) : count(count) { route->result = {'l'}; }

  // `places` has the member's values among the call's. False if it cannot go with the others.
  bool add(const Route& member, std::vector<int> places) {
    int number = members++;
    if (member.is_refusal || (number && member.device != route->device)) return false;
    route->device = member.device, route->backend = member.backend, route->shows_memory = member.shows_memory;
    route->launch_kernel = member.launch_kernel, route->is_capturing = member.is_capturing;
    // An op that gives no list gives one vector, in which its members' parts lie end to end.
    bool is_part = member.result.kind == 'v';
    int64_t shift = 0;
    if (is_part && number) {
      Extra& whole = route->extras[0];
      if (whole.dtype != member.extras[0].dtype) return false;
      shift = whole.shape[0] * c10::elementSize(whole.dtype), whole.shape[0] += member.extras[0].shape[0];
      places.push_back(count);
    } else {
      add_extras(member, places);
    }
    for (int n : member.written) route->written.push_back(places[n]);
    for (auto access : member.accesses) {
      access.value = places[access.value], access.member = number;
      route->accesses.push_back(access);
    }
    for (auto& launch : member.launches) add(launch, places, shift);
    if (is_part) route->result = renumbered(member.result, places);
    else route->result.items.push_back(renumbered(member.result.items[0], places));
    return true;
  }

  std::shared_ptr<Route> finish() {
    for (size_t n = 0; n < rows.size(); n++) {
      Launch& launch = route->launches[n];
      if (launch.programs * launch.threads > UINT32_MAX) return nullptr;  // see `fit_to_grid`
      rows[n].owners.resize((launch.programs + 1) / 2 * 2);
      launch.fixed.assign((char*)rows[n].geometries.data(), rows[n].geometries.size() * 8);
      launch.fixed.append((char*)rows[n].owners.data(), rows[n].owners.size() * 4);
    }
    return route;
  }
};

// `columns` are lists of one length, or values that stand for all members.
std::shared_ptr<Route> route_by_members(Table<Route>& routes, PyObject* columns, PyObject* options,
                                        size_t count) {
  auto is_list = [](py::handle column) {
    return PyList_CheckExact(column.ptr()) || PyTuple_CheckExact(column.ptr());
  };
  std::vector<int> starts;
  Py_ssize_t length = -1, total = 0;
  for (auto column : py::handle(columns)) {
    if (is_list(column) && length >= 0 && Py_SIZE(column.ptr()) != length) return nullptr;
    if (is_list(column)) length = Py_SIZE(column.ptr());
    starts.push_back(std::exchange(total, total + (is_list(column) ? length : 1)));
  }
  if (length < 2 || total != count) return nullptr;
  JoinedRoute joined(count);
  const Guards state;
  for (Py_ssize_t n = 0; n < length; n++) {
    Guards guards = state;
    std::vector<int> places = starts;
    guards.note(Guards::SEQUENCE, starts.size());
    for (size_t k = 0; k < starts.size(); k++) {
      PyObject* value = PySequence_Fast_GET_ITEM(columns, k);
      if (is_list(value))
        guards.note(Guards::SEQUENCE, 1), value = PySequence_Fast_GET_ITEM(value, n), places[k] += n;
      guards.add(value, false);
    }
    guards.add(options, true);
    auto member = routes.find(guards.key);
    if (!member || member->launches.empty() || !joined.add(*member, std::move(places))) return nullptr;
  }
  return joined.finish();
}

}  // namespace
