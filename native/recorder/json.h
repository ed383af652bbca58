// Just enough to write JSON.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>

namespace ggnb {

class Json {
 public:
  Json& open(char bracket) { return token({&bracket, 1}); }

  Json& close(char bracket) {
    text_ += bracket;
    return *this;
  }

  // Spaces after a value.
  Json& pad(size_t count) {
    text_.append(count, ' ');
    return *this;
  }

  Json& key(std::string_view name) { return value(name).close(':'); }

  // `text` as it stands, after a comma if one is due.
  Json& token(std::string_view text) {
    if (!text_.empty() && std::string_view("[{:").find(text_.back()) == std::string_view::npos) {
      text_ += ',';
    }
    text_ += text;
    return *this;
  }

  Json& value(std::string_view text) {
    open('"');
    for (unsigned char c : text) {
      if (c < ' ' || c == '"' || c == '\\') {
        text_ += "\\u00" + hex(&c, 1);
      } else {
        text_ += static_cast<char>(c);
      }
    }
    return close('"');
  }

  template <class T, class = std::enable_if_t<std::is_integral_v<T>>>
  Json& value(T number) {
    if constexpr (std::is_same_v<T, bool>) return token(number ? "true" : "false");
    return token(std::to_string(number));
  }

  template <class T>
  Json& field(std::string_view name, const T& content) {
    return key(name).value(content);
  }

  template <class Items>
  Json& list(std::string_view name, const Items& items) {
    key(name).open('[');
    for (const auto& item : items) value(item);
    return close(']');
  }

  static std::string hex(const unsigned char* bytes, size_t size) {
    std::string digits;
    for (size_t i = 0; i < 2 * size; ++i) {
      digits += "0123456789abcdef"[bytes[i / 2] >> (i % 2 ? 0 : 4) & 15];
    }
    return digits;
  }

  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

}  // namespace ggnb
