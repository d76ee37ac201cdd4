// Package vmflags knows which kinds of mapping a move carries. CRIU passes over a flag that it does not know.
package vmflags

import (
	"fmt"
	"slices"
	"strings"

	"drover.dev/drover/checkpoint/features"
)

// kernelsOwn are the mappings that every process is given anew, whatever their flags.
var kernelsOwn = []string{"[vdso]", "[vvar]", "[vvar_vclock]", "[vsyscall]"}

var carried = slices.Concat(
	// These follow from how the mapping is made.
	[]string{"rd", "wr", "ex", "sh", "mr", "mw", "me", "ms", "gd", "dw", "de", "ac", "nr", "ht", "dp", "lo", "lf"},
	// These are advice.
	[]string{"sr", "rr", "dc", "dd", "mg", "hg", "nh", "wf", "gu"},
	// These come from tracking and from the pager. A program's own userfaultfd is found by its descriptor.
	[]string{"sd", "uw", "um"},
	// On arm64 the libraries of most distributions have branch target checks. No correct program depends on them.
	[]string{"bt"},
)

var meanings = map[string]string{
	"sl": "is sealed (" + features.Sealing.Hint() + ")",
	"ss": "is a shadow stack",
	"mt": "has memory tags",
	"sf": "is synchronous (MAP_SYNC)",
	"io": "is a device's memory",
	"pf": "is a device's memory",
	"mm": "holds pages that a driver put there",
}

// Uncarried describes the first mapping in a process's smaps that a move would change. If there is none, it returns "".
func Uncarried(smaps string) string {
	var heading string
	for line := range strings.Lines(smaps) {
		if first := line[0]; first < 'A' || first > 'Z' {
			heading = line
		} else if flags, found := strings.CutPrefix(line, "VmFlags:"); found {
			if fault := judge(heading, flags); fault != "" {
				return fault
			}
		}
	}
	return ""
}

func judge(heading, flags string) string {
	const nameColumn = 5
	columns := strings.Fields(heading)
	if len(columns) < nameColumn {
		return fmt.Sprintf("a mapping that reads %q", heading)
	}
	name := strings.Join(columns[nameColumn:], " ")
	describe := func(fault string) string {
		return strings.TrimSpace("a mapping at "+columns[0]+" "+name) + " that " + fault
	}
	switch {
	case slices.Contains(kernelsOwn, name):
		return ""
	case strings.HasPrefix(name, "/[aio]"):
		return describe("is a context of Linux AIO")
	case strings.HasPrefix(name, "[") && name != "[heap]" && name != "[stack]" && !strings.HasPrefix(name, "[anon:") && !strings.HasPrefix(name, "[anon_shmem:"):
		return describe("is of an unknown kind")
	}
	for flag := range strings.FieldsSeq(flags) {
		if slices.Contains(carried, flag) {
			continue
		}
		if meaning, known := meanings[flag]; known {
			return describe(meaning)
		}
		return describe("has the unknown flag " + flag)
	}
	return ""
}
