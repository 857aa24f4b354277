// A question of satisfiability, and the search for values that satisfy it.

#include <algorithm>
#include <cmath>
#include <string>
#include <unordered_map>

struct Range {
  Int low = -LARGEST, high = LARGEST;
};

template <class Value>
void append_bytes(std::string& text, Value value) {
  text.append(reinterpret_cast<const char*>(&value), sizeof value);
}

class Query {
 public:
  std::vector<Object*> facts;      // the assertions that are no bounds, and last the assumption
  std::vector<Object*> terms;      // all that those are made of, with operands before their users
  std::vector<Object*> variables;  // those of `terms`
  std::vector<Range> ranges;       // of each variable

  // Most assertions bound a variable that nothing else mentions. Such a variable is left out, and
  // gets its value here, unless its bounds contradict each other.
  Query(const std::vector<Object*>& assertions, Object* assumption) {
    Walk bounded;
    std::vector<Range> bounds;
    for (Object* assertion : assertions) sort_out(assertion, bounded, bounds);
    if (assumption) facts.push_back(assumption);
    // The next walk overwrites each term's place, so the ranges are put by first.
    std::vector<std::pair<Object*, Range>> by_variable;
    for (Object* variable : bounded.terms) by_variable.push_back({variable, bounds[variable->place]});

    Walk walk;
    for (Object* fact : facts) walk.add(fact);
    for (auto& [variable, range] : by_variable) {
      if (range.low > range.high) walk.add(variable);
    }
    terms = walk.terms;
    std::vector<Range> by_place(terms.size());
    for (auto& [variable, range] : by_variable) {
      if (walk.has(variable)) by_place[variable->place] = range;
      else unrelated_.push_back({variable, nearest_to_zero(range)});
    }
    for (Object* term : terms) {
      if (!is_leaf(term)) operations_.push_back(term);
      if (!is_variable(term)) continue;
      variables.push_back(term);
      ranges.push_back(term->sort == BOOL_SORT ? Range{0, 1} : by_place[term->place]);
    }
    for (Range range : ranges) is_empty_ |= range.low > range.high;
    note_excluded_values();
  }

  // Returns a text that is the same for queries that differ only in the names of their variables.
  std::string content() const {
    std::string text;
    append_bytes(text, terms.size());
    for (Object* term : terms) {
      append_bytes(text, term->function);
      append_bytes(text, term->sort);
      append_bytes(text, term->number);
      for (Object* operand : term->operands) {
        if (operand && !is_leaf(term)) append_bytes(text, operand->place);
      }
    }
    for (Range range : ranges) append_bytes(text, range);
    for (Object* fact : facts) append_bytes(text, fact->place);
    return text;
  }

  // Returns the value of every variable, once a witness or Z3 has satisfied the query.
  std::vector<std::pair<Object*, Int>> model() const {
    std::vector<std::pair<Object*, Int>> values = unrelated_;
    for (Object* variable : variables) values.push_back({variable, variable->value});
    return values;
  }

  // Makes the search start from the values of an earlier model, as far as the ranges allow.
  void start_from(const std::vector<std::pair<Object*, Int>>& model) {
    for (Object* variable : variables) variable->value = 0;
    for (auto& [variable, value] : model) variable->value = value;
    for (Object* variable : variables) best_.push_back(variable->value);
  }

  // Tries so many more sets of values, and returns whether one makes every fact true. That set is
  // then left in the variables. Each try changes the best set so far a little, or starts anew.
  bool find_witness(int tries) {
    if (is_empty_) return false;
    best_.resize(variables.size());
    for (; tries > 0; tries--, tried_++) {
      bool is_new_start = tried_ > 0 && (tried_ < 8 || ++stalled_ > STALL_LIMIT);
      for (size_t i = 0; i < variables.size(); i++) set(i, is_new_start ? draw(i) : best_[i]);
      if (variables.empty()) return evaluate_all() && holds();
      if (tried_ > 0 && !is_new_start) change_some();
      if (!evaluate_all()) continue;
      if (holds()) return true;
      float distance = 0;
      distances_.assign(terms.size(), -1);
      for (Object* fact : facts) distance += distance_from(fact, true);
      bool is_restart = stalled_ > STALL_LIMIT;
      if (distance < best_distance_ || is_restart) stalled_ = 0;
      if (distance <= best_distance_ || is_restart) {
        best_distance_ = distance;
        for (size_t i = 0; i < variables.size(); i++) best_[i] = variables[i]->value;
      }
    }
    return false;
  }

 private:
  static const int STALL_LIMIT = 150;

  std::vector<std::pair<Object*, Int>> unrelated_;
  std::vector<Object*> operations_;
  bool is_empty_ = false;
  std::vector<std::vector<Int>> excluded_;  // for each variable
  std::vector<Int> best_;
  std::vector<float> distances_;
  float best_distance_ = INFINITY;
  int tried_ = 0, stalled_ = 0;
  Word random_state_ = 0;  // Each query draws the same numbers, whatever came before it.

  static Int nearest_to_zero(Range range) { return std::min(std::max<Int>(0, range.low), range.high); }

  // Narrows a variable's range if the assertion compares it with a constant, and else keeps it.
  void sort_out(Object* assertion, Walk& bounded, std::vector<Range>& bounds) {
    Function function = assertion->function;
    if (function == mk_and) {
      sort_out(assertion->operands[0], bounded, bounds);
      sort_out(assertion->operands[1], bounded, bounds);
      return;
    }
    if (mk_le <= function && function <= mk_gt) {
      bool is_reversed = function == mk_ge || function == mk_gt;
      int gap = function == mk_lt || function == mk_gt;
      Object* less = assertion->operands[is_reversed];
      Object* more = assertion->operands[!is_reversed];
      bool is_upper = is_variable(less) && is_constant(more);
      if (is_upper || (is_constant(less) && is_variable(more))) {
        Object* variable = is_upper ? less : more;
        bounded.add(variable);
        bounds.resize(bounded.terms.size());
        Range& range = bounds[variable->place];
        if (is_upper) range.high = std::min(range.high, more->value - gap);
        else range.low = std::max(range.low, less->value + gap);
        return;
      }
    }
    facts.push_back(assertion);
  }

  bool evaluate_all() { return std::all_of(operations_.begin(), operations_.end(), evaluate); }

  bool holds() const {
    return std::all_of(facts.begin(), facts.end(), [](Object* fact) { return fact->value != 0; });
  }

  // Every value that a variable gets goes through here, so that a witness is within its bounds.
  void set(size_t i, Int value) {
    auto [low, high] = ranges[i];
    value = std::clamp(value, low, high);
    const std::vector<Int>& excluded = excluded_[i];
    for (size_t steps = 0; steps < excluded.size(); steps++) {
      if (!std::binary_search(excluded.begin(), excluded.end(), value)) break;
      value = value < high ? value + 1 : low;
    }
    variables[i]->value = value;
  }

  // What follows only guides the search. No answer rests on it.

  // TVM counts the values of a variable by excluding one after another.
  void note_excluded_values() {
    excluded_.resize(variables.size());
    for (Object* fact : facts) {
      if (fact->function != mk_distinct || !is_constant(fact->operands[1])) continue;
      auto found = std::find(variables.begin(), variables.end(), fact->operands[0]);
      if (found == variables.end()) continue;
      excluded_[found - variables.begin()].push_back(fact->operands[1]->value);
    }
    for (std::vector<Int>& values : excluded_) std::sort(values.begin(), values.end());
  }

  Word random(Word limit) {
    random_state_ = random_state_ * 6364136223846793005 + 1442695040888963407;
    return (random_state_ >> 32) % limit;
  }

  Int draw(size_t i) {
    auto [low, high] = ranges[i];
    if (high - low < 4096 && random(2)) return low + random(high - low + 1);
    switch (random(12)) {
      case 0: return std::min<Int>(high, INT64_MAX) - random(4);
      case 1: return std::max<Int>(low, INT64_MIN) + random(4);
      case 2: return -Int(random(Word(1) << random(10)));
      case 3: return Int(1) << random(34);
      default: return nearest_to_zero(ranges[i]) + random(Word(2) << random(13));
    }
  }

  void change_some() {
    do {
      size_t i = random(variables.size());
      Int value = variables[i]->value, step = Int(1) << (random(2) ? 0 : random(12));
      switch (random(8)) {
        case 0: case 1: set(i, draw(i)); break;
        case 2: case 3: set(i, value + step); break;
        case 4: case 5: set(i, value - step); break;
        case 6: set(i, value ^ (Int(1) << random(9))); break;
        default: set(i, variables[random(variables.size())]->value);
      }
    } while (random(3) == 0);
  }

  // Says how far a boolean term is from having the wanted value.
  float distance_from(Object* term, bool wanted) {
    if (bool(term->value) == wanted) return 0;
    if (is_leaf(term)) return 1;
    float& distance = distances_[term->place];
    if (distance >= 0) return distance;
    Object *a = term->operands[0], *b = term->operands[1];
    Function function = term->function;
    if (function == mk_not) return distance = distance_from(a, !wanted);
    if (function == mk_and || function == mk_or) {
      float first = distance_from(a, wanted), second = distance_from(b, wanted);
      return distance = (function == mk_and) == wanted ? first + second : std::min(first, second);
    }
    Int gap = std::min<Int>(magnitude(a->value - b->value), INT64_MAX);
    return distance = 1 + std::log2(1 + float(int64_t(gap))) / 8;
  }
};
