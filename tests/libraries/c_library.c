// The C library's input, output, strings and formats. `footprint.h` explains the test.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

// Each eight bytes hold this string.
#define TEXT "12 3456"
#define USUAL(i) TEXT[(i) % 8]
typedef char Element;
#include "footprint.h"

// The optimiser must not know these, or it would not call the library.
static const char *volatile text = TEXT;
static volatile size_t four = 4;
static volatile long result;

static FILE *input(void) { return fmemopen(TEXT, 7, "r"); }

static int pipe_with_text(void) {
  int ends[2];
  return pipe(ends) || write(ends[1], TEXT, 7) != 7 ? -1 : ends[0];
}

static int scan(const char *format, ...) {
  va_list list;
  va_start(list, format);
  int count = vsscanf(text, format, list);
  va_end(list);
  return count;
}

int main(int count, char **words) {
  if (count > 1) mode = words[1];
  FILE *null = fopen("/dev/null", "w");
  struct iovec parts[] = {{a, 3}, {a + 11, 9}};
  char other[64], *line = a + 8;
  size_t room = 16;
  int number;

  CALL(RANGE(3, 12), 0, fwrite(a + 3, four, 3, null));
  CALL(RANGE(3, 12), 0, fwrite_unlocked(a + 3, four, 3, null));
  CALL(RANGE(3, 4), 0, result = write(fileno(null), a + 3, four));
  CALL(RANGE(3, 4), 0, result = pwrite(fileno(null), a + 3, four, 0));
  CALL(RANGE(0, 3) | RANGE(11, 9), 0, result = writev(fileno(null), parts, 2));
  CALL(RANGE(8, 8), 0, fputs(a + 8, null));
  CALL(0, RANGE(8, 7), result = fread(a + 8, 1, 5 * four, input()));
  CALL(0, RANGE(8, 7), result = fread_unlocked(a + 8, 1, 5 * four, input()));
  CALL(0, RANGE(8, 7), result = read(pipe_with_text(), a + 8, 5 * four));
  CALL(0, RANGE(0, 3) | RANGE(11, 4), result = readv(pipe_with_text(), parts, 2));
  CALL(0, RANGE(8, 8), result = !fgets(a + 8, 5 * four, input()));
  CALL(0, RANGE(8, 8), result = getline(&line, &room, input()));

  CALL(RANGE(2, 6), 0, result = strlen(a + 2));
  CALL(RANGE(2, 4), 0, result = strnlen(a + 2, four));
  CALL(RANGE(0, 8), RANGE(16, 8), strcpy(a + 16, a));
  CALL(RANGE(0, 4), RANGE(16, 4), strncpy(a + 16, a, four));
  CALL(RANGE(8, 8), 0, other[0] = 0, result = *strcat(other, a + 8));
  CALL(RANGE(0, 8), 0, result = strcmp(a, text));
  CALL(RANGE(0, 4), 0, result = strncmp(a, text, four));
  CALL(RANGE(0, 4), 0, result = memcmp(a, text, four));
  CALL(RANGE(0, 4), 0, result = !strchr(a, text[3]));
  CALL(RANGE(0, 3), 0, result = strcspn(a, text + 2));
  CALL(RANGE(0, 7), 0, result = !strstr(a, text + 3));
  CALL(RANGE(0, 3), 0, result = strtod(a, NULL));
  CALL(RANGE(0, 4), RANGE(16, 4), result = !mempcpy(a + 16, a, four));

  CALL(RANGE(8, 8), 0, fprintf(null, "%d %f %Lf %% %s", 1, 2.0, 3.0L, a + 8));
  CALL(RANGE(8, 4), 0, fprintf(null, "%d%d%d%d%Lf%*.*s%p", 1, 2, 3, 4, 5.0L, 9, 4, a + 8, a));
  CALL(RANGE(8, 2), 0, fprintf(null, "%2$.2s %1$g", 1.0, a + 8));
  CALL(RANGE(0, 8), RANGE(16, 8), result = sprintf(a + 16, "%.0s%s", "", a));
  CALL(0, RANGE(16, 8), result = snprintf(a + 16, 5 * four, "%d%g%c%d%d%d%s", 1, 2.0, ' ', 3, 4, 5, text + 6));
  CALL(RANGE(8, 8), 0, result = sscanf(a + 8, "%d", &number));
  CALL(0, RANGE(3, 5), result = sscanf(text, "%*d %s %d", a + 3, (int *)(a + 16)));
  CALL(0, RANGE(0, 2) | RANGE(11, 5), result = fscanf(input(), "%2c %[^]x]", a, a + 11));
  CALL(0, RANGE(8, 4), result = sscanf("857748017", "%d", (int *)(a + 8)));
  CALL(0, AT(8), result = scan("%c", a + 8));
  return number != 12;
}
