package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/test/guests/subject/report"
)

// surroundingsRoutes tell what the kernel shows and allows the program.
func surroundingsRoutes(mux *http.ServeMux) {
	started := time.Now()
	mux.HandleFunc("/clocks", func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(report.Clocks{
			"monotonic, by vDSO": time.Since(started),
			"monotonic":          readClock(unix.CLOCK_MONOTONIC),
			"monotonic, raw":     readClock(unix.CLOCK_MONOTONIC_RAW),
			"boot time":          readClock(unix.CLOCK_BOOTTIME),
		})
	})
	mux.HandleFunc("/confinement", func(w http.ResponseWriter, _ *http.Request) { _ = json.NewEncoder(w).Encode(confinement()) })

	// /fill takes memory until the container is at 90% of its limit, and /ballast reads all of that.
	ballast := &memory{}
	mux.HandleFunc("/fill", func(http.ResponseWriter, *http.Request) {
		now := confinement()
		ballast = newStillMemory(int(now.MemoryLimit*9/10-now.AnonymousMemory)>>20 + 1)
	})
	mux.HandleFunc("/ballast", func(w http.ResponseWriter, _ *http.Request) {
		_, corrupt := ballast.check()
		_, _ = fmt.Fprint(w, corrupt)
	})
}

func readClock(id int32) time.Duration {
	var now unix.Timespec
	must(unix.ClockGettime(id, &now))
	return time.Duration(now.Nano())
}

var (
	credentials     = regexp.MustCompile(`(?m)^(Uid|Gid|Groups|Cap\w+|NoNewPrivs|Seccomp\w*):.*$`)
	anonymousMemory = regexp.MustCompile(`(?m)^anon (\d+)$`)
)

func confinement() report.Confinement {
	read := func(file string) string {
		content, err := os.ReadFile(file)
		must(err)
		return strings.TrimSpace(string(content))
	}
	c := report.Confinement{Unshare: fmt.Sprint(unix.Unshare(0)), Cgroup: read("/proc/self/cgroup")}
	threads, _ := filepath.Glob("/proc/self/task/*/status")
	for _, thread := range threads {
		c.Threads = append(c.Threads, strings.Join(credentials.FindAllString(read(thread), -1), "\n"))
	}
	c.Threads = slices.Compact(c.Threads)
	c.MemoryLimit, _ = strconv.ParseInt(read("/sys/fs/cgroup/memory.max"), 10, 64)
	c.AnonymousMemory, _ = strconv.ParseInt(anonymousMemory.FindStringSubmatch(read("/sys/fs/cgroup/memory.stat"))[1], 10, 64)
	return c
}
