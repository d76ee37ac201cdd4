package v1alpha1

import "cmp"

const (
	// ProtocolVersion is raised by each change to what a source sends that an older target cannot follow.
	ProtocolVersion = 3
	// OldestProtocolVersion is raised when a target stops serving older sources.
	OldestProtocolVersion = 1
)

// Protocol says which other agents an agent can talk to. One that publishes none has version 1.
type Protocol struct {
	// Version is what the agent speaks as a source, and the newest that it serves as a target.
	Version int32 `json:"version"`
	// Oldest is the oldest version that it serves as a target.
	Oldest int32 `json:"oldest"`
}

// OwnProtocol is that of this release.
func OwnProtocol() Protocol { return Protocol{Version: ProtocolVersion, Oldest: OldestProtocolVersion} }

// Compare returns 0 if p serves a source that speaks the other, -1 if p is too old for it, and +1 if it is too new.
func (p Protocol) Compare(source Protocol) int {
	switch spoken := cmp.Or(source.Version, 1); {
	case spoken > cmp.Or(p.Version, 1):
		return -1
	case spoken < p.Oldest:
		return +1
	}
	return 0
}
