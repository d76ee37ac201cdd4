package preflight

import (
	"fmt"
	"os"
	"strings"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/internal/errclass"
)

// ownNamespace is one that all of a container's threads must be in.
type ownNamespace struct {
	// link is its name in a thread's ns folder, and id what that must lead to.
	link, id string
}

// readNamespaces takes every kind that this kernel has.
func (c *container) readNamespaces() error {
	links, err := os.ReadDir("/proc/self/ns")
	if err != nil {
		return err
	}
	for _, link := range links {
		// The first process's own user namespace, and those for its children, need other models.
		model := fmt.Sprintf("/proc/%d/ns/%s", c.initPid, strings.TrimSuffix(link.Name(), "_for_children"))
		if link.Name() == "user" {
			model = "/proc/self/ns/user"
		}
		// A first thread that has ended is in none, and is refused as what it is.
		if id, err := os.Readlink(model); err == nil {
			c.namespaces = append(c.namespaces, ownNamespace{link.Name(), id})
		} else if !proc.Gone(err) {
			return err
		}
	}
	return nil
}

func (c *container) inspectNamespaces(t thread) error {
	for _, expected := range c.namespaces {
		id, err := os.Readlink(t.path("ns/" + expected.link))
		// A PID namespace has no link until its first process starts.
		if err != nil && (!proc.Gone(err) || isEnding(t.tid)) {
			return err
		}
		if id != expected.id {
			c.Add(errclass.UnsupportedNamespace, "%s has a %s namespace of its own", t.title, strings.TrimSuffix(expected.link, "_for_children"))
		}
	}
	return nil
}
