package v1alpha1

// ProtocolVersion is raised by each change to what agents send each other.
const ProtocolVersion = 4

// Protocol says which other agents an agent can talk to: those with the same.
type Protocol struct {
	Version int32 `json:"version"`
}

// OwnProtocol is that of this release.
func OwnProtocol() Protocol { return Protocol{Version: ProtocolVersion} }
