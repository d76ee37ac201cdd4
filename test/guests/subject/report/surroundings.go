package report

import "time"

// Confinement is the answer to GET /confinement, which needs cgroup v2.
type Confinement struct {
	// Threads has each different set of credentials, capabilities and seccomp state that a thread has, as /proc puts it.
	Threads []string
	// Unshare is how unshare(0) fails. Only a seccomp filter makes it.
	Unshare string
	Cgroup  string
	// MemoryLimit and AnonymousMemory are the cgroup's, in bytes.
	MemoryLimit, AnonymousMemory int64
}

// Clocks is the answer to GET /clocks: each clock that does not follow the date, by name.
type Clocks map[string]time.Duration
