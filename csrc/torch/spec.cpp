#include "spec.h"

#include <locale.h>
#ifdef __APPLE__
#include <xlocale.h>
#endif

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

namespace pe {
namespace {

// 1 / (2 pi) with 1200 fractional bits, lowest word first: enough to reduce the largest float64 and
// still keep 64.
constexpr int kFractionBits = 1200, kWords = 19;
constexpr uint64_t kTurnsPerRadian[kWords] = {
    0x57421580cc11bf1e, 0xa4ba9afed7ec47e3, 0x7c5ecf41ce7de294, 0xfa8b5d49eeb1faf9,
    0xc26dd3d18fd9a797, 0x9b47db4d9fb3c9f2, 0x6603fbcbc462d682, 0x4a0ec7fe25fff781,
    0xce7d272117e2ef7e, 0xdf904e64758e60d4, 0xd1213a671c09ad17, 0x69cfba208d7d4bae,
    0x64873f877ac72c4a, 0x74b801924bba8274, 0xf1586dc91b8e9093, 0xe4107f9458eaf7ae,
    0x377036d8a5664f10, 0x054a7f09d5f47d4d, 0x000028be60db9391};
constexpr double kTau = 6.283185307179586;

struct Malformed {};

void require(bool condition) {
  if (!condition) throw Malformed{};
}

// Takes what comes before the first separator off the text.
std::string_view take_until(std::string_view* text, char separator) {
  const std::string_view head = text->substr(0, text->find(separator));
  text->remove_prefix(std::min(head.size() + 1, text->size()));
  return head;
}

double real(std::string_view text) {
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);  // for its decimal point
  const std::string terminated(text);
  char* end;
  const double value = strtod_l(terminated.c_str(), &end, plain);
  require(!text.empty() && end == terminated.c_str() + text.size() && std::isfinite(value));
  return value;
}

int64_t integer(double value, int64_t low, int64_t high) {
  require(value >= low && value <= high && value == std::floor(value));
  return value;
}

std::vector<double> reals(std::string_view text) {
  std::vector<double> values;
  while (!text.empty()) values.push_back(real(take_until(&text, ',')));
  return values;
}

int choice(std::string_view text, std::initializer_list<std::string_view> allowed) {
  const auto found = std::find(allowed.begin(), allowed.end(), text);
  require(found != allowed.end());
  return found - allowed.begin();
}

// gain * sin(frequency * position[axis] + quarter * pi / 2)
struct Sine {
  double frequency, gain;
  uint32_t axis, quarter;
};

// One plain sinusoid or rotation.
struct Block {
  int64_t dim;
  Pairing layout = kCopy;
  double base = 10000, gain = 1;
  bool cos_first = false;
  std::optional<uint32_t> only;  // a sinusoid of just the sines, 0, or just the cosines, 1
  std::optional<double> shift;
  std::optional<std::vector<double>> frequencies, axes;

  void set(std::string_view key, std::string_view value) {
    if (key == "layout") {
      layout = choice(value, {"half", "interleaved"}) ? kInterleaved : kHalf;
    } else if (key == "base") {
      base = real(value);
    } else if (key == "gain") {
      gain = real(value);
    } else if (key == "cos_first") {
      cos_first = choice(value, {"False", "True"});
    } else if (key == "only") {
      only = choice(value, {"sin", "cos"});
    } else if (key == "shift") {
      shift = real(value);
    } else if (key == "frequencies") {
      frequencies = reals(value);
    } else {
      require(key == "axes");
      axes = reals(value);
    }
  }

  std::vector<double> inv_freq() const {
    if (frequencies) return *frequencies;
    const int64_t count = shift ? dim / 2 : (dim + 1) / 2;
    const double span = shift ? count - *shift : dim / 2.0;
    require(span > 0);
    std::vector<double> values;
    for (int64_t i = 0; i < count; ++i) values.push_back(std::pow(base, -i / span));
    return values;
  }

  std::vector<Sine> pairs() const {
    std::vector<Sine> sines;
    const std::vector<double> each = inv_freq();
    const int64_t count = each.size();
    require(layout != kCopy && base > 0 && (count == dim / 2 || count == (dim + 1) / 2));
    require(!axes || axes->size() == each.size());
    for (int64_t i = 0; i < count; ++i) {
      require(std::isfinite(each[i]));
      const uint32_t axis = axes ? integer((*axes)[i], 0, kMaxAxes - 1) : 0;
      sines.push_back({each[i], gain, axis, 0});
    }
    return sines;
  }

  // An odd width has one more sine than cosines, or else ends on a zero.
  std::vector<Sine> channels(const std::vector<Sine>& sines) const {
    if (only) {
      std::vector<Sine> row = sines;
      for (Sine& each : row) each.quarter = *only;
      return row;
    }
    std::vector<Sine> row(dim);
    const int64_t num_sines = sines.size(), num_cosines = dim / 2;
    for (int64_t i = 0; i < num_sines; ++i) {
      int64_t sine = cos_first ? num_cosines + i : i, cosine = cos_first ? i : num_sines + i;
      if (layout == kInterleaved) {
        sine = 2 * i + (cos_first && i < num_cosines);
        cosine = 2 * i + !cos_first;
      }
      row[sine] = sines[i];
      if (i < num_cosines) row[cosine] = {sines[i].frequency, gain, sines[i].axis, 1};
    }
    return row;
  }
};

uint32_t float_bits(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

void fill_table(Spec* spec, const std::vector<Sine>& sines) {
  spec->num_freqs = divide_up(sines.size(), 16) * 16;
  if (spec->source != kFromSpec) return;
  spec->freqs.resize(kNumFields * spec->num_freqs);
  for (size_t i = 0; i < sines.size(); ++i) {
    const auto field = [&](Field row) -> uint32_t& {
      return spec->freqs[row * spec->num_freqs + i];
    };
    const uint64_t increment = phase_increment(sines[i].frequency);
    field(kIncrementLow) = increment;
    field(kIncrementHigh) = increment >> 32;
    field(kPhase) = sines[i].quarter << 30;
    field(kGain) = float_bits(sines[i].gain);
    field(kRate) = float_bits(std::clamp(sines[i].frequency, -1e30, 1e30) / kTau);  // kept finite
    field(kAxis) = sines[i].axis;
  }
}

void add_segment(Spec* spec, const Block& block) {
  std::vector<Segment>& segments = spec->segments;
  if (block.layout == kInterleaved && !segments.empty() &&
      segments.back().pairing == kInterleaved) {
    segments.back().width += block.dim;
  } else {
    segments.push_back({block.layout, spec->dim, block.dim, spec->dim / 2});
  }
}

std::vector<Block> read_fields(Spec* spec, std::string_view text) {
  spec->kind = static_cast<Kind>(
      choice(take_until(&text, ' '), {"none", "sinusoidal", "rotary", "learned", "normalized"}));
  std::optional<double> length;
  std::vector<Block> blocks;
  while (!text.empty()) {
    std::string_view value = take_until(&text, ' ');
    const std::string_view key = take_until(&value, '=');
    if (key == "dim") {
      blocks.push_back({integer(real(value), 1, kMaxWidth)});
    } else if (!blocks.empty()) {
      blocks.back().set(key, value);
    } else if (key == "start") {
      spec->start = integer(real(value), -kMaxWidth, kMaxWidth);
    } else if (key == "source") {
      spec->source = choice(value, {"table", "frequencies"}) ? kFromFrequencies : kFromTable;
    } else if (key == "position_axes") {
      spec->num_axes = integer(real(value), 1, kMaxAxes);
    } else {
      require(key == "length");
      length = real(value);
    }
  }
  const bool is_periodic = spec->kind == kSinusoidal || spec->kind == kRotary;
  require(is_periodic != blocks.empty() && blocks.size() <= kMaxSegments);
  require(!spec->start || (spec->kind == kRotary && blocks.size() == 1));
  require(!spec->num_axes || spec->source == kFromFrequencies);
  if (spec->source != kFromSpec) {
    require(spec->kind == kRotary && blocks.size() == 1);
    const Block& block = blocks[0];
    require(block.base == Block{}.base && !block.shift && !block.frequencies && !block.axes);
    require(block.gain == 1 || spec->source == kFromFrequencies);
    spec->gain = block.gain;
  }
  if (spec->kind == kNormalized) {
    require(length && *length > 0);
    spec->length = *length;
  }
  return blocks;
}

void decode(Spec* spec, std::string_view text) {
  std::vector<Sine> sines;
  for (const Block& block : read_fields(spec, text)) {
    std::vector<Sine> own = block.pairs();
    spec->unit_gain &= block.gain == 1 && 2 * static_cast<int64_t>(own.size()) >= block.dim;
    if (block.axes) {
      spec->num_axes = max(spec->num_axes, 1);
      for (const Sine& each : own) spec->num_axes = max(spec->num_axes, each.axis + 1);
    }
    require(!block.only || (spec->kind == kSinusoidal && block.dim % 2 == 0));
    if (spec->kind == kRotary) {
      require(block.dim % 2 == 0);
      add_segment(spec, block);
    } else {
      own = block.channels(own);
    }
    sines.insert(sines.end(), own.begin(), own.end());
    spec->dim += block.only ? block.dim / 2 : block.dim;
  }
  const int64_t start = spec->start.value_or(0);
  require(spec->dim <= kMaxWidth && start + spec->dim <= (start < 0 ? 0 : kMaxWidth));
  fill_table(spec, sines);
}

}  // namespace

uint64_t phase_increment(double frequency) {
  int exponent;
  const uint64_t mantissa = std::ldexp(std::frexp(std::fabs(frequency), &exponent), 53);
  uint64_t product[kWords + 1];
  unsigned __int128 carry = 0;
  for (int i = 0; i < kWords; ++i, carry >>= 64) {
    carry += static_cast<unsigned __int128>(kTurnsPerRadian[i]) * mantissa;
    product[i] = carry;
  }
  product[kWords] = carry;
  // The 64 bits that we want, and the one below them that rounds.
  const int lowest = kFractionBits + 53 - exponent - 65;
  const auto word = [&](int i) -> unsigned __int128 { return i <= kWords ? product[i] : 0; };
  const unsigned __int128 halves = (word(lowest / 64 + 1) << 64 | word(lowest / 64)) >> lowest % 64;
  const uint64_t increment = (halves + 1) >> 1;
  return frequency < 0 ? -increment : increment;
}

Spec::Spec(std::string_view text) {
  try {
    decode(this, text);
  } catch (Malformed) {
    refuse("spec must describe an encoding, got '" + std::string(text.substr(0, 200)) + "'");
  }
}

void Spec::check_width(const Tensor& x) const {
  if (dim && !start) {
    if (x.width() != dim) x.refuse("have " + std::to_string(dim) + " channels");
    return;
  }
  const int64_t fewest = !start ? 0 : *start < 0 ? -*start : *start + dim;
  if (x.width() < fewest || x.width() > kMaxWidth) {
    x.refuse("have " + std::to_string(fewest) + " to " + std::to_string(kMaxWidth) + " channels");
  }
}

void Spec::describe(Geometry* g, Type type, int64_t width, int64_t first) const {
  g->kind = kind;
  g->type = type;
  g->width = width;
  g->axes = max(num_axes, 1);
  g->num_freqs = num_freqs;
  g->unit_gain = unit_gain;
  g->ramp_length = length;
  g->scale = 1;
  g->unencoded_id = -1;
  g->angles.heads = 1;
  if (kind != kRotary) return;
  const auto add = [g](const Segment& segment) {
    if (segment.width > 0) g->segments[g->num_segments++] = segment;
  };
  add({kCopy, 0, first, 0});
  for (const Segment& each : segments) {
    add({each.pairing, first + each.channel, each.width, each.first_freq});
  }
  add({kCopy, first + dim, width - first - dim, 0});
}

}  // namespace pe
