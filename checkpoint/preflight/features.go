package preflight

import (
	"errors"
	"os"
	"regexp"
	"slices"
	"strings"

	"drover.dev/drover/checkpoint/features"
	"drover.dev/drover/checkpoint/memory/vmflags"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/hidden"
	"drover.dev/drover/internal/errclass"
)

var (
	protectionKey = regexp.MustCompile(`\nProtectionKey: +[1-9]`)
	kernelTLS     = regexp.MustCompile(`TlsCurr\w+\s+[1-9]`)
)

// inspectFeatures finds what CRIU would drop without a word, and no single process shows.
func (c *container) inspectFeatures() {
	// Without the kernel's TLS module there is no such file.
	if counters, _ := proc.Read(c.initPid, "net/tls_stat"); kernelTLS.MatchString(counters) {
		c.Add(errclass.UnsupportedSocket, "the pod has a connection that the kernel encrypts (kTLS)")
	}
	if c.spec.Linux.Seccomp != nil && c.spec.Linux.Seccomp.ListenerPath != "" {
		c.Add(errclass.UnsupportedProcess, "the seccomp profile of container %s has the listener %s", c.name, c.spec.Linux.Seccomp.ListenerPath)
	}
	if c.mayUse(features.Keyrings) && c.hasSessionKeys() {
		c.Add(errclass.UnsupportedProcess, "container %s has keys in its session keyring (%s)", c.name, features.Keyrings.Hint())
	}
	for _, feature := range features.Invisible() {
		if feature.IsEnabledBy(c.spec.Annotations) {
			c.Add(errclass.UnsupportedProcess, "container %s may use %s, which not every node can see (%s)", c.name, feature, feature.Hint())
		}
	}
}

// findHiddenFeatures prepares inspectHiddenFeatures. A node that cannot see them lets the pod pass.
func (c *container) findHiddenFeatures() error {
	if !slices.ContainsFunc(features.Invisible(), c.mayUse) {
		return nil
	}
	users, err := c.hiddenUsers()
	if errors.Is(err, hidden.ErrUnseen) {
		return nil
	}
	c.hidden = users
	return err
}

func (c *container) inspectHiddenFeatures(t thread) {
	for _, feature := range features.Invisible() {
		if slices.Contains(c.hidden[feature], t.tid) {
			c.Add(errclass.UnsupportedProcess, "%s uses %s (%s)", t.title, feature, feature.Hint())
		}
	}
}

// mayUse does not go by the profile of a container that was moved here. Its processes have kept the filter
// that they started with, perhaps on the stock runtime.
func (c *container) mayUse(feature features.Feature) bool {
	return c.moved || !feature.IsWithheldBy(c.spec)
}

// hasSessionKeys looks at the keyring that runc has named after the container.
func (c *container) hasSessionKeys() bool {
	all, _ := os.ReadFile("/proc/keys") // Not every kernel has keys.
	_, rest, found := strings.Cut(string(all), " _ses."+c.id+": ")
	return found && !strings.HasPrefix(rest, "empty")
}

// inspectMappingFlags walks all of a process's memory, at some 20 ms for each GiB.
func (c *container) inspectMappingFlags(p process) error {
	// Drover's own dump has judged the flags that it read.
	if c.frozen && !c.stock && features.ProtectionKeys.IsWithheldBy(c.spec) {
		return nil
	}
	smaps, err := os.ReadFile(p.path("smaps"))
	if err != nil {
		return err
	}
	if c.mayUse(features.ProtectionKeys) && protectionKey.Match(smaps) {
		c.Add(errclass.UnsupportedProcess, "%s uses memory protection keys (%s)", p.title, features.ProtectionKeys.Hint())
	}
	if fault := vmflags.Uncarried(string(smaps)); fault != "" {
		c.Add(errclass.UnsupportedFile, "%s has %s", p.title, fault)
	}
	return nil
}

// inspectLabel finds a process that has left its container's SELinux domain, which is the only one that a restore gives.
func (c *container) inspectLabel(p process) error {
	if c.spec.Process.SelinuxLabel == "" {
		return nil
	}
	text, err := os.ReadFile(p.path("attr/current"))
	if label := strings.TrimRight(string(text), "\x00\n"); err == nil && domainOf(label) != domainOf(c.spec.Process.SelinuxLabel) {
		c.Add(errclass.UnsupportedProcess, "%s has the SELinux label %s, not its container's", p.title, label)
	}
	return err
}

// domainOf leaves out the level, which the kernel may spell in another way.
func domainOf(label string) string {
	parts := strings.SplitN(label, ":", 4)
	return strings.Join(parts[:min(3, len(parts))], ":")
}
