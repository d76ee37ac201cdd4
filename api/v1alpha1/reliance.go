package v1alpha1

import "slices"

// Reliance is something in a pod that stays right only on a node with a certain feature.
type Reliance struct {
	Feature Feature `json:"feature"`
	// Message names the process and the object.
	Message string `json:"message"`
}

// UnmetReliances returns a clause about this node for each reliance whose feature it lacks.
func (s *MigrationNodeStatus) UnmetReliances(reliances []Reliance) (clauses []string) {
	for _, reliance := range reliances {
		if !slices.Contains(s.Features, reliance.Feature) {
			clauses = append(clauses, "lacks the feature "+string(reliance.Feature)+": "+reliance.Message)
		}
	}
	return clauses
}
