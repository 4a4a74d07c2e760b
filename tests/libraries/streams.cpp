// The streams of C++. `footprint.h` explains the test.
#include <fstream>
#include <sstream>

#define USUAL(i) 7
typedef int Element;
#include "footprint.h"

int main(int count, char **words) {
  if (count > 1) mode = words[1];
  const int sevens[] = {7, 7, 7};
  std::istringstream bytes(std::string((const char *)sevens, sizeof sevens)), text("7");
  std::ofstream buffered("/dev/null"), direct;
  direct.rdbuf()->pubsetbuf(nullptr, 0);
  direct.open("/dev/null");

  CALL(RANGE(2, 4), 0, buffered.write((char *)(a + 2), 16));
  CALL(RANGE(2, 4), 0, direct.write((char *)(a + 2), 16));
  CALL(AT(2), 0, direct << (char *)(a + 2));
  CALL(0, RANGE(2, 3), bytes.read((char *)(a + 2), 40));
  CALL(0, AT(5), text >> a[5] >> a[6]);
}
