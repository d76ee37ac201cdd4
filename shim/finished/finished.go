// Package finished is the annotation by which a replacement's shim learns of the containers that had ended in the old pod.
package finished

import "encoding/json"

// Annotation repeats the API's, since the shim links no Kubernetes package.
const Annotation = "drover.dev/finished-containers"

// Containers holds exit codes by name.
type Containers map[string]int32

// Parse takes a malformed or empty value for none.
func Parse(text string) (c Containers) {
	if json.Unmarshal([]byte(text), &c) != nil {
		return nil
	}
	return c
}

// Has reports whether the container is among them.
func (c Containers) Has(name string) bool {
	_, has := c[name]
	return has
}

func (c Containers) String() string {
	text, _ := json.Marshal(map[string]int32(c))
	return string(text)
}
