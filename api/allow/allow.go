// Package allow has the words by which a pod's owner accepts a difference, so that the pod can move.
package allow

import (
	"fmt"
	"slices"
	"strings"
	"unicode"
)

// Annotation lists a pod's words, with commas.
const Annotation = "drover.dev/allow"

// Word is one of them.
// +kubebuilder:validation:Enum=unknown-owner;host-port;lost-events;read-events;file-identity;start-time;peer-credentials;ipc-creator;other-runtime;new-address;lost-dependents;volume-ahead
type Word string

// The words that this release knows.
const (
	UnknownOwner Word = "unknown-owner"
	HostPort     Word = "host-port"
	// LostEvents accepts IN_Q_OVERFLOW in place of inotify events that a program has left unread.
	LostEvents Word = "lost-events"
	// ReadEvents accepts that a watch for opens and reads reports those by which the files are copied.
	ReadEvents Word = "read-events"
	// FileIdentity accepts new device and inode numbers for open files, on a target that cannot keep them.
	FileIdentity Word = "file-identity"
	// StartTime accepts new start times for processes, on a target that cannot keep them.
	StartTime Word = "start-time"
	// PeerCredentials accepts that SO_PEERCRED shows root for the Unix connections that are open at the move.
	PeerCredentials Word = "peer-credentials"
	// IPCCreator accepts root as the creator of System V objects that their creator has given away.
	IPCCreator Word = "ipc-creator"
	// OtherRuntime accepts Drover's runtime in place of one on the stock shim with its own binary, base spec or network.
	OtherRuntime Word = "other-runtime"
	// NewAddress accepts that an address which the program knows stops working, where it cannot be kept.
	NewAddress Word = "new-address"
	// LostDependents accepts that objects which the controller may not change are deleted with the old pod.
	LostDependents Word = "lost-dependents"
	// VolumeAhead accepts that a pod which is restored from a snapshot or a standby's checkpoint finds on its volumes what it wrote afterwards.
	VolumeAhead Word = "volume-ahead"
)

var known = Words{UnknownOwner, HostPort, LostEvents, ReadEvents, FileIdentity, StartTime, PeerCredentials, IPCCreator, OtherRuntime, NewAddress, LostDependents, VolumeAhead}

// Hint tells a refused pod's owner how to accept the difference.
func (a Word) Hint() string {
	return fmt.Sprintf("to move it nonetheless, add %s to its annotation %s", a, Annotation)
}

// Words are the words of one pod.
type Words []Word

// Of reads a pod's annotations.
func Of(annotations map[string]string) (words Words) {
	for word := range strings.FieldsFuncSeq(strings.ToLower(annotations[Annotation]), func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		words = append(words, Word(word))
	}
	return words
}

// Has reports whether the word is among them.
func (a Words) Has(word Word) bool { return slices.Contains(a, word) }

// Validate fails for the first word that this release does not know.
func (a Words) Validate() error {
	for _, word := range a {
		if !known.Has(word) {
			return fmt.Errorf("%.40q is not one of %q", word, known)
		}
	}
	return nil
}
