package v1alpha1

import (
	"fmt"
	"slices"
	"strings"
	"unicode"
)

// Allowance is a word of AnnotationAllow: something that a pod's owner accepts so that it can move.
type Allowance string

// The words of AnnotationAllow.
const (
	AllowUnknownOwner Allowance = "unknown-owner"
	AllowHostPort     Allowance = "host-port"
	// AllowLostEvents accepts IN_Q_OVERFLOW in place of inotify events that a program has left unread.
	AllowLostEvents Allowance = "lost-events"
	// AllowFileIdentity accepts new device and inode numbers for open files, on a target that cannot keep them.
	AllowFileIdentity Allowance = "file-identity"
	// AllowStartTime accepts new start times for processes, on a target that cannot keep them.
	AllowStartTime Allowance = "start-time"
	// AllowPeerCredentials accepts that SO_PEERCRED shows root for the Unix connections that are open at the move.
	AllowPeerCredentials Allowance = "peer-credentials"
	// AllowIPCCreator accepts root as the creator of System V objects that their creator has given away.
	AllowIPCCreator Allowance = "ipc-creator"
	// AllowOtherRuntime accepts Drover's runtime in place of one on the stock shim with its own binary, base spec or network.
	AllowOtherRuntime Allowance = "other-runtime"
)

var knownAllowances = Allowances{AllowUnknownOwner, AllowHostPort, AllowLostEvents, AllowFileIdentity, AllowStartTime, AllowPeerCredentials, AllowIPCCreator, AllowOtherRuntime}

// Hint tells a refused pod's owner how to accept the difference.
func (a Allowance) Hint() string {
	return fmt.Sprintf("to move it nonetheless, add %s to its annotation %s", a, AnnotationAllow)
}

// Allowances are the words of one pod.
type Allowances []Allowance

// AllowancesOf reads a pod's annotations.
func AllowancesOf(annotations map[string]string) (words Allowances) {
	for word := range strings.FieldsFuncSeq(strings.ToLower(annotations[AnnotationAllow]), func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		words = append(words, Allowance(word))
	}
	return words
}

// Has reports whether the word is among them.
func (a Allowances) Has(word Allowance) bool { return slices.Contains(a, word) }

// Validate fails for the first word that this release does not know.
func (a Allowances) Validate() error {
	for _, word := range a {
		if !knownAllowances.Has(word) {
			return fmt.Errorf("%.40q is not one of %q", word, knownAllowances)
		}
	}
	return nil
}
