// Package commit decides where a migrated program runs. Its two state machines
// do no I/O: events go in, and a state and actions come out.
//
// The caller must make a new state durable before it performs any action, and
// must perform the actions in order. Each may be performed again after a crash.
//
// Either side may abort alone: the source until it records SourceGo, the target
// until it records TargetResumed. In SourceGo the source never guesses.
//
// A target that has all of the pod's state may have the only copy, so it keeps that unless
// it is told otherwise. The controller says "go" in the place of a source that is gone.
//
// A sequential move has no copy to resume while the old pod exists. Its first attempt
// ends in SourceStored and TargetStored. Each later one has only a target, which
// restores from its own disk and takes the controller's request for "go".
package commit

// SourceState is the durable state of the source.
type SourceState string

const (
	// SourceCopying lasts from before anything is done to the pod until the verdict.
	SourceCopying SourceState = "Copying"
	// SourceGo means that the target may resume the program.
	SourceGo SourceState = "Go"
	// SourceStored means that the controller may have the pod restored from the checkpoint.
	SourceStored SourceState = "Stored"
	// SourceReleased is final: it will, and the frozen copy never runs again.
	SourceReleased SourceState = "Released"
	// SourceMoved is final: the program runs on the target.
	SourceMoved SourceState = "Moved"
	// SourceUndone is final: the program runs on the source.
	SourceUndone SourceState = "Undone"
)

// SourceEvent is something that the source learns.
type SourceEvent int

const (
	// SourceRestarted is the first event after the agent has started.
	SourceRestarted SourceEvent = iota
	// SourceGivesUp is a failure, a deadline or a cancellation.
	SourceGivesUp
	// BothHeld means that both copies are whole and frozen.
	BothHeld
	// NoAnswer means that "go" may or may not have arrived.
	NoAnswer
	// HeardResumed is the target's answer, directly or from the PodMigration.
	HeardResumed
	// HeardAborted is its other answer, or its node being declared out of service.
	HeardAborted
	// BothStored means that both nodes have the frozen pod's checkpoint on disk.
	BothStored
	// HeardTaken means that the controller has taken that checkpoint.
	HeardTaken
	// CopyLost takes the place of SourceRestarted if the pod's processes are gone, and were
	// never thawed or started again. What the target may hold is then the only copy.
	CopyLost
	// Salvaged takes the place of HeardAborted if the pod was deleted for the commit, and
	// this node has its checkpoint on disk.
	Salvaged
)

// TargetState is the durable state of the target.
type TargetState string

const (
	// TargetWaiting lasts from before the pod is parked until all its state has arrived.
	TargetWaiting TargetState = "Waiting"
	// TargetRestoring need not be made durable: a restart aborts it like TargetWaiting.
	TargetRestoring TargetState = "Restoring"
	// TargetHeld means that the restored copy is frozen. It outlasts a restart if it
	// was made durable, which is worth the time only if "go" is late.
	TargetHeld TargetState = "Held"
	// TargetResumed is final: the program runs on the target.
	TargetResumed TargetState = "Resumed"
	// TargetAborted is final: it never will.
	TargetAborted TargetState = "Aborted"
	// TargetStored is final: the node has the checkpoint, for a later attempt to restore.
	TargetStored TargetState = "Stored"
)

// TargetEvent is something that the target learns.
type TargetEvent int

const (
	// TargetRestarted is the first event after the agent has started.
	TargetRestarted TargetEvent = iota
	// TargetGivesUp is a failure, the source's abort, or an order to discard the copy.
	TargetGivesUp
	// CalledOff is a wish to end the attempt, by someone who does not know that the source lives.
	CalledOff
	// Arrived means that all of the pod's state is staged.
	Arrived
	// Restored means that every container is restored and frozen.
	Restored
	// HeardGo is the source's commit, or the controller's in its place.
	HeardGo
	// Sealed means that the whole checkpoint is on disk.
	Sealed
)

// Action is something to do to the pod, or to tell the peer.
type Action int

const (
	// SendGo leads to HeardResumed, HeardAborted or NoAnswer.
	SendGo Action = iota
	// SendAbort spares the target a wait. It may be lost.
	SendAbort
	// Thaw lets the source's copy run on.
	Thaw
	// Forward sends the old address's traffic to the replacement.
	Forward
	// Resume lets the target's copy run.
	Resume
	// Discard destroys the target's copy.
	Discard
	// OfferCheckpoint leads to HeardTaken, HeardAborted or NoAnswer.
	OfferCheckpoint
)

// Step returns the source's next state and its actions.
func (s SourceState) Step(event SourceEvent) (SourceState, []Action) {
	switch {
	case s == SourceCopying && (event == BothHeld || event == CopyLost):
		return SourceGo, []Action{SendGo}
	case s == SourceCopying && (event == SourceGivesUp || event == SourceRestarted || event == HeardAborted):
		return SourceUndone, []Action{Thaw, SendAbort}

	case s == SourceGo && event == HeardResumed:
		return SourceMoved, []Action{Forward}
	case s == SourceGo && event == HeardAborted:
		return SourceUndone, []Action{Thaw}
	case s == SourceGo && (event == NoAnswer || event == SourceRestarted):
		return s, []Action{SendGo}

	case s == SourceCopying && event == BothStored, s == SourceGo && event == Salvaged,
		s == SourceStored && (event == NoAnswer || event == SourceRestarted):
		return SourceStored, []Action{OfferCheckpoint}
	case s == SourceStored && event == HeardTaken:
		return SourceReleased, []Action{Forward}
	case s == SourceStored && event == HeardAborted:
		return SourceUndone, []Action{Thaw}

	case s == SourceMoved && event == SourceRestarted:
		return s, []Action{Forward}
	case s == SourceUndone && event == SourceRestarted:
		return s, []Action{Thaw, SendAbort}
	}
	return s, nil
}

// Final reports whether the source knows where the program runs.
func (s SourceState) Final() bool {
	return s == SourceMoved || s == SourceUndone || s == SourceReleased
}

// Step returns the target's next state and its actions. Its answer to the source
// is its state, once that is final.
func (s TargetState) Step(event TargetEvent) (TargetState, []Action) {
	switch {
	case s == TargetWaiting && event == Arrived:
		return TargetRestoring, nil
	case s == TargetRestoring && event == Restored:
		return TargetHeld, nil
	case s == TargetWaiting && event == Sealed:
		return TargetStored, nil
	case s == TargetHeld && event == HeardGo:
		return TargetResumed, []Action{Resume}
	// A source that has lost its copy says "go" without waiting for the restore, and says it again.
	case s == TargetRestoring && (event == HeardGo || event == CalledOff),
		s == TargetHeld && (event == Restored || event == CalledOff || event == TargetRestarted):
		return s, nil
	case !s.Final():
		return TargetAborted, []Action{Discard}

	case s == TargetResumed && event == TargetRestarted:
		return s, []Action{Resume}
	// A restore that was under way at the abort has made a copy after all.
	case s == TargetAborted && (event == TargetRestarted || event == Restored):
		return s, []Action{Discard}
	}
	return s, nil
}

// Final reports whether the target has given its verdict.
func (s TargetState) Final() bool {
	return s == TargetResumed || s == TargetAborted || s == TargetStored
}
