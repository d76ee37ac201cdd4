package eviction

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"unicode"
)

// Requesters are patterns of user names, in which * stands for any text. It is a flag.
type Requesters []string

// DefaultRestarters are the Vertical Pod Autoscaler's updater and Argo Rollouts, in any namespace and under any release's prefix.
func DefaultRestarters() Requesters {
	return Requesters{"system:serviceaccount:*vpa-updater", "system:serviceaccount:*vertical-pod-autoscaler-updater", "system:serviceaccount:*argo-rollouts"}
}

// Has reports whether a pattern matches the user.
func (r Requesters) Has(user string) bool {
	return slices.ContainsFunc(r, func(pattern string) bool { matches, _ := path.Match(pattern, user); return matches })
}

// Set implements flag.Value.
func (r *Requesters) Set(text string) error {
	*r = strings.FieldsFunc(text, func(c rune) bool { return c == ',' || unicode.IsSpace(c) })
	for _, pattern := range *r {
		if _, err := path.Match(pattern, ""); err != nil {
			return fmt.Errorf("%q: %w", pattern, err)
		}
	}
	return nil
}

func (r *Requesters) String() string { return strings.Join(*r, ",") }
