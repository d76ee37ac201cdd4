// Package action names what a decision can have the controller do.
package action

// Action is something done to the pods. Each can be repeated.
type Action string

const (
	// None waits for the world to change.
	None Action = ""
	// Propose creates the replacement as a dry run.
	Propose Action = "Propose"
	// CreateReplacement creates it.
	CreateReplacement Action = "CreateReplacement"
	// DeleteReplacement deletes a replacement that can no longer take over.
	DeleteReplacement Action = "DeleteReplacement"
	// WithholdLabels hides a replacement that has its node from those who would take it for the pod.
	WithholdLabels Action = "WithholdLabels"
	// OpenGate gives the replacement its labels back, and opens its readiness gate.
	OpenGate Action = "OpenGate"
	// SwapOwners takes the old pod from its owners and gives them the replacement.
	SwapOwners Action = "SwapOwners"
	// LeaveServices takes the ledger's labels off the old pod.
	LeaveServices Action = "LeaveServices"
	// FindServices looks up which labels those are.
	FindServices Action = "FindServices"
	// ReturnSource undoes SwapOwners and LeaveServices for the old pod.
	ReturnSource Action = "ReturnSource"
	// DeleteSource deletes the old pod.
	DeleteSource Action = "DeleteSource"
	// StartReplacement ends the hold on a replacement that waited for the old pod to stop.
	StartReplacement Action = "StartReplacement"
	// TidyReplacement removes the annotations that only the move needed.
	TidyReplacement Action = "TidyReplacement"
	// RecordTemplate stores the spec of a sequential move's replacement.
	RecordTemplate Action = "RecordTemplate"
	// SendHerald creates the pod that asks for the disks on the target.
	SendHerald Action = "SendHerald"
	// DismissHerald deletes it.
	DismissHerald Action = "DismissHerald"
	// Vacate takes the old pod from its owners, and deletes it and the previous one.
	Vacate Action = "Vacate"
	// ForceVacate is Vacate without the wait for their nodes.
	ForceVacate Action = "ForceVacate"
	// Lodge gives an interim pod what the old pod owns, and takes that from its owners.
	Lodge Action = "Lodge"
	// CreateRename creates the migration that Rename returns.
	CreateRename Action = "CreateRename"
	// DeleteRename deletes one that has failed.
	DeleteRename Action = "DeleteRename"
	// OpenSnapshot creates the PodSnapshot with its template, and lets the source write it.
	OpenSnapshot Action = "OpenSnapshot"
	// VerifySnapshot finds it in the store.
	VerifySnapshot Action = "VerifySnapshot"
	// KeepSnapshot marks it ready.
	KeepSnapshot Action = "KeepSnapshot"
	// GrantSnapshot lets the replacement's node read it.
	GrantSnapshot Action = "GrantSnapshot"
	// Lend gives a replacement that has no node to the old pod's owners.
	Lend Action = "Lend"
	// Reclaim takes it back.
	Reclaim Action = "Reclaim"
	// CatchUp gives a standby's pod the old pod's present labels and annotations.
	CatchUp Action = "CatchUp"
	// Enlist leaves it without only those labels that any replacement lacks.
	Enlist Action = "Enlist"
	// Shelter gives the migration what a pod owns that may be removed at any moment, takes the pod from its Job, and keeps it on a node that is in doubt.
	Shelter Action = "Shelter"
	// Loosen gives that pod back to its Job, and keeps it on its node even when that is declared off.
	Loosen Action = "Loosen"
	// Relent lets Kubernetes remove it again.
	Relent Action = "Relent"
	// Unshelter undoes all that.
	Unshelter Action = "Unshelter"
	// Ungate lets the scheduler place a suspended pod.
	Ungate Action = "Ungate"
)
