/* usage: flock shared|exclusive DESCRIPTOR. It fails if another has the lock. The lab's BusyBox lacks this. */
#include <stdlib.h>
#include <sys/file.h>

int main(int count, char **words) {
    return count != 3 || flock(atoi(words[2]), LOCK_NB | (words[1][0] == 's' ? LOCK_SH : LOCK_EX));
}
