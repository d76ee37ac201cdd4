package throttle

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"drover.dev/drover/checkpoint/proc/freezer"
)

// Suffered returns for how long CPU limits have held back a thread's cgroup and those above it, on all CPUs together.
func Suffered(tid int) time.Duration {
	folder, err := freezer.Folder(tid, "cpu")
	if err != nil {
		return 0
	}
	return sufferedBelow(freezer.FolderAt("", "cpu"), folder)
}

func sufferedBelow(root, folder string) (sum time.Duration) {
	units := map[string]time.Duration{"throttled_time": time.Nanosecond, "throttled_usec": time.Microsecond}
	for ; strings.HasPrefix(folder, root); folder = filepath.Dir(folder) {
		text, _ := os.ReadFile(filepath.Join(folder, "cpu.stat")) // Without it there is no limit.
		for line := range strings.Lines(string(text)) {
			var name string
			var count int64
			_, _ = fmt.Sscan(line, &name, &count)
			sum += time.Duration(count) * units[name]
		}
	}
	return sum
}
